import pytest

from tests.batch.support import Batch


@pytest.fixture
def batch(sandbox, tmp_path, small):
    return Batch(sandbox, tmp_path, small)
