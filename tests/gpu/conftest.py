"""These tests run on an emulated GPU, or with `--hardware` on a real one."""

import ctypes
import json
import os

import pytest

from colibri_kernels.cuda.abi import load_ptx
from colibrid.gpu.driver import find_gpus
from tests.gpu.emulator import write_driver
from tests.support.sandbox import ROOT


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="use this machine's NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _driver(request, tmp_path_factory):
    load_ptx()  # so that no test's output has the notice about compiling
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--hardware"):
            folder = tmp_path_factory.mktemp("driver")
            patch.setenv("EMULATOR_FOLDER", str(folder))
            patch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
            ctypes.CDLL(write_driver(folder, ROOT))
        find_gpus()  # without one, every test fails at once, and says why
        yield


@pytest.fixture
def emulated(request):
    """Makes the environment in which a process sees other cards, or faults."""
    if request.config.getoption("--hardware"):
        pytest.skip("only the emulator can be told to do this")
    return lambda **rules: {"EMULATED_GPUS": json.dumps(rules)}
