"""These tests run on an emulated GPU, or with `--hardware` on a real one."""

import ctypes
import fcntl
import importlib
import json
import os
import subprocess
import sys

import pytest

from colibri_client.gpu.card import Card
from colibri_kernels.cuda.library import library_path
from colibrid.gpu.driver import find_gpus
from tests.gpu.emulator import write_driver
from tests.gpu.helpers import LIBRARIES
from tests.support.sandbox import ROOT


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="use this machine's NVIDIA GPU")


def _compile_all():
    """In one process, which is quicker, and so that no test's output has the notice about compiling."""
    folder = library_path("core").parent
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "compiling.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        missing = [x for name in LIBRARIES if not library_path(name).exists() for x in (name, library_path(name))]
        if missing:
            subprocess.run([sys.executable, "-m", "colibri_kernels.cuda.native.build", *missing], check=True)


def pytest_collection_finish():
    _compile_all()  # here, since it may take longer than a test may


@pytest.fixture(scope="session", autouse=True)
def _driver(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--hardware"):
            folder = tmp_path_factory.mktemp("driver")
            patch.setenv("EMULATOR_FOLDER", str(request.config.cache.mkdir("emulated-kernels")))
            patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
            ctypes.CDLL(write_driver(folder, ROOT))
        find_gpus()  # without one, every test fails at once, and says why
        yield


@pytest.fixture(autouse=True)
def _short_prompts_stream(monkeypatch):
    monkeypatch.setattr("colibri_client.gpu.recording.STREAM_MIN_TOKENS", 128)  # the emulator is slow


@pytest.fixture(scope="module")
def card():
    card = Card(find_gpus()[0])
    with card.resources:
        yield card


@pytest.fixture
def emulator(request):
    """The emulated driver of this process."""
    if request.config.getoption("--hardware"):
        pytest.skip("this needs the emulator")
    return importlib.import_module("tests.gpu.emulator.driver")


@pytest.fixture
def emulated(emulator):
    """Makes the environment in which a process sees other cards, or faults."""
    return lambda **rules: {"EMULATED_GPUS": json.dumps(rules)}
