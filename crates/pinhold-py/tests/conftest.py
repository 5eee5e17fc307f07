import signal
import tempfile

import pytest

import fake_cuda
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


@pytest.fixture
def fake_cuda_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "fake-cuda"
    if not folder.exists():
        fake_cuda.build(folder)
    monkeypatch.setenv(fake_cuda.FOLDER, str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def pytest_terminal_summary(terminalreporter):
    """Names skipped tests in the way that `cargo xtask test` reads."""
    for report in terminalreporter.stats.get("skipped", []):
        terminalreporter.write_line(f"SKIPPED {report.nodeid}: {report.longrepr[2]}")
