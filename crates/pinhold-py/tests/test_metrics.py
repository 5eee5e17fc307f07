"""`pinhold metrics`, as the parser of Prometheus's own client reads it."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import pinhold
from support import COMMAND, PATIENCE

NAME = 'a "b" \\n\\ {c="d"}, # é'


def run(*arguments):
    return subprocess.check_output([*COMMAND, *arguments], timeout=PATIENCE).decode()


def scrape():
    """By name, the labels and the value of each series."""
    found = {}
    for family in text_string_to_metric_families(run("metrics")):
        assert family.documentation and family.type in ("counter", "gauge")
        for name, labels, value, *_ in family.samples:
            assert name.endswith("_total") == (family.type == "counter")
            assert labels not in [other for other, _ in found.setdefault(name, [])]
            found[name].append((labels, value))
    return found


def test_arenas_disks_and_datasets(samples, tmp_path):
    with pinhold.Arena(NAME, size="4MiB", disk=tmp_path / "disk", disk_size="16MiB") as arena:
        named = pinhold.CachedDataset(samples, arena, name=NAME + "\n\x1b")
        unnamed = pinhold.CachedDataset(samples, arena)
        assert [named[0][1], named[1][1], named[1][1], unnamed[5][1]] == [0, 1, 1, 5]
        found, (top,) = scrape(), json.loads(run("top", "--json"))["arenas"]

    own = {"arena": NAME}
    assert top["hits"] > 0 and top["disk"]["written_bytes"] > 0
    assert found["pinhold_arena_hits_total"] == [(own, top["hits"])]
    assert found["pinhold_arena_used_bytes"] == [(own, top["used_bytes"])]
    assert found["pinhold_disk_written_bytes_total"] == [(own, top["disk"]["written_bytes"])]
    assert found["pinhold_client_blocks"][0][0] == own | {"pid": str(os.getpid())}
    assert found["pinhold_dataset_samples"] == [
        (own | {"dataset": NAME + "\n\\u{1b}"}, 2),
        (own | {"token": top["datasets"][1]["job"]}, 1),
    ]


@pytest.mark.parametrize("kind", ["pool", "cache"])
def test_pools_and_caches(folder, kind):
    """Python has neither, but `bench` has. They last only a moment, so it is stopped."""
    arguments = ["bench", "/dev/zero", "--whole-file", "--sizes=4K", f"--strategies={kind}"]
    environment = os.environ | {"PINHOLD_METRICS": "1"}
    deadline = time.monotonic() + PATIENCE
    with subprocess.Popen([*COMMAND, *arguments], env=environment) as bench:
        try:
            while time.monotonic() < deadline:
                time.sleep(0.01)
                bench.send_signal(signal.SIGSTOP)
                assert os.WIFSTOPPED(os.waitpid(bench.pid, os.WUNTRACED)[1])
                if any(file.stat().st_size for file in Path(folder).iterdir()):
                    break
                bench.send_signal(signal.SIGCONT)
            found = scrape()
        finally:
            bench.kill()
    ((labels, _),) = found[f"pinhold_{kind}_pinned_bytes"]
    assert (labels[kind], labels["pid"]) == ("bench", str(bench.pid))
    assert 0 <= found[f"pinhold_{kind}_age_seconds"][0][1] < PATIENCE
    assert scrape() == {}
