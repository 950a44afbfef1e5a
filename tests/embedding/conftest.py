from contextlib import closing

import pytest

from tests.support import forkserver
from tests.support.sandbox import Sandbox


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, _fork_server):
    """One sandbox for all of a file's tests."""
    with pytest.MonkeyPatch.context() as patch, closing(Sandbox(tmp_path_factory.mktemp("home"))) as sandbox:
        patch.setenv("COLIBRI_HOME", str(sandbox.home))
        forkserver.use(patch, _fork_server)
        yield sandbox
