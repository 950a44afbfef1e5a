import os
import signal

import pytest
from hypothesis import settings

from colibri_kernels.cpu.library import LIBRARIES, load_library
from colibri_kernels.cpu.pool import Pool
from tests.support import forkserver, tiny
from tests.support.hub import serve_hub
from tests.support.sandbox import ROOT, Sandbox

INSTALLED_SUITES = ("real", "peer", "web", "gpu", "cluster")  # whose commands start as a user's do

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Compiling must not count against the first test's time limit, or put its notice in any test's output."""
    for library in LIBRARIES:
        load_library(library)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_variants"):
            if item.function in seen:
                item.add_marker("slow")
            seen.add(item.function)


@pytest.fixture(scope="session", autouse=True)
def _apart_from_the_user(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("COLIBRI_", "COLI_")) and name != "COLIBRI_SIMD"]:
            patch.delenv(name)
        patch.setenv("COLIBRI_HOME", str(tmp_path_factory.mktemp("unused")))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each process would compile our source again
        # A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        yield


@pytest.fixture(scope="session")
def _fork_server(_apart_from_the_user):
    with forkserver.running(ROOT) as address:
        yield address


@pytest.fixture(autouse=True)
def _forked_processes(request, monkeypatch):
    if not request.node.get_closest_marker("installed") and request.path.parent.name not in INSTALLED_SUITES:
        forkserver.use(monkeypatch, request.getfixturevalue("_fork_server"))


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    sandbox = Sandbox(tmp_path / "colibri home")
    monkeypatch.setenv("COLIBRI_HOME", str(sandbox.home))
    yield sandbox
    sandbox.close()


@pytest.fixture(scope="session")
def pool():
    with Pool(2) as pool:
        yield pool


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "small")


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "wide", **tiny.WIDE)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    tiny.write_parrot(tmp_path / "hub/acme/Parrot", [*b"Hey", tiny.END], shards=2)
    tiny.write_model(tmp_path / "hub/acme/mamba", model_type="mamba")
    with serve_hub(tmp_path / "hub") as (address, downloads):
        for name, value in {"HF_ENDPOINT": address, "HF_HOME": tmp_path / "hf", "NO_PROXY": "127.0.0.1"}.items():
            monkeypatch.setenv(name, str(value))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield downloads
