from contextlib import ExitStack, closing

import pytest

from tests.support.api import Server, write_agent
from tests.support.sandbox import Sandbox


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    return write_agent(tmp_path_factory.mktemp("models") / "agent")


@pytest.fixture(scope="module")
def _scripted(tmp_path_factory, agent, small):
    with pytest.MonkeyPatch.context() as patch, closing(Sandbox(tmp_path_factory.mktemp("api"))) as sandbox:
        patch.setenv("COLIBRI_HOME", str(sandbox.home))
        sandbox.colibrid("add", small)
        with closing(Server(sandbox, agent, "--seed=1", is_scripted=True)) as server:
            yield server


@pytest.fixture
def server(_scripted):
    _scripted.script("")
    return _scripted


@pytest.fixture
def serve(sandbox):
    with ExitStack() as servers:
        yield lambda *flags, **options: servers.enter_context(closing(Server(sandbox, *flags, **options)))
