import signal
import tempfile

import pytest

import pinhold
from support import Samples

# A shell starts a job in the background with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    """Each test's arenas have a folder of their own, in memory."""
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="pinhold-test-") as folder:
        monkeypatch.setenv("PINHOLD_DIR", folder)
        yield folder


@pytest.fixture
def arena():
    with pinhold.Arena("test", size="16MiB") as arena:
        yield arena


@pytest.fixture
def samples(tmp_path):
    return Samples(tmp_path / "log")


def pytest_terminal_summary(terminalreporter):
    """Names skipped tests in the way that `cargo xtask test` reads."""
    for report in terminalreporter.stats.get("skipped", []):
        terminalreporter.write_line(f"SKIPPED {report.nodeid}: {report.longrepr[2]}")
