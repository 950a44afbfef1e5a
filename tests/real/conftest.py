from pathlib import Path

import huggingface_hub
import pytest

from tests.support.sandbox import Sandbox

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="session")
def granite():
    return Path(huggingface_hub.snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))


@pytest.fixture(scope="module")
def pulled(tmp_path_factory, granite):
    sandbox = Sandbox(tmp_path_factory.mktemp("granite"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLIBRI_HOME", str(sandbox.home))
        try:
            sandbox.colibrid("pull", GRANITE, "--name=granite")
            yield sandbox
            sandbox.colibrid("rm", "granite")
        finally:
            sandbox.close()
