import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from hotlap.machine.flags import flags_kept
from hotlap.processes import launchers
from hotlap.processes.workers import WORKER_MODULES

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# Importing these takes seconds, in each worker that exports or compiles.
PRELOADED = ["torch.onnx._internal.exporter._compat", "onnxscript", "torch._inductor.compile_fx"]
if torch.cuda.is_available():  # they would start CUDA, after which no worker can be forked
    PRELOADED = []


def pytest_collectstart():
    torch.manual_seed(0)  # for the tensors that a test module draws as it is imported


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


class SharedServer:
    """One fork server for all tests, so that each doesn't wait for torch to be imported."""

    def __init__(self, server):
        self.server, self.started = server, set()
        self.is_ready = server.is_ready

    def start(self, channel):
        pid = self.server.start(channel)
        self.started.add(pid)
        return pid

    def end(self, pid):
        self.started.discard(pid)
        return self.server.end(pid)

    def close(self):
        for pid in list(self.started):
            self.end(pid)


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    server = launchers.new_launcher(
        [*WORKER_MODULES, *PRELOADED], tmp_path_factory.mktemp("server")
    )
    yield server
    server.close()


@pytest.fixture(autouse=True)
def isolated(fork_server, tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own folder and seed, and leaves torch's settings as they were."""
    monkeypatch.setattr(launchers, "new_launcher", lambda *_: SharedServer(fork_server))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    torch.manual_seed(0)
    with flags_kept():
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder that HOTLAP_TEST_DATA names; docs/architecture.md says what is in it."""
    folder = Path(os.environ.get("HOTLAP_TEST_DATA", "missing"))
    if not (folder / "unpack").is_file():
        pytest.skip("HOTLAP_TEST_DATA doesn't name the folder of real data")
    return folder


@pytest.fixture(scope="session")
def unpacked(real_data):
    folder = Path(tempfile.gettempdir(), "hotlap-test-data")
    subprocess.run([sys.executable, real_data / "unpack", folder], check=True)
    return folder
