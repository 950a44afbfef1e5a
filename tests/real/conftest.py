from pathlib import Path

import huggingface_hub
import pytest

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="session")
def granite():
    return Path(huggingface_hub.snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))
