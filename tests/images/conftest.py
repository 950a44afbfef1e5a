import pytest

from tests.api.conftest import serve  # noqa: F401  (a fixture)
from tests.support import towers


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return towers.write_model(tmp_path_factory.mktemp("models") / "seeing")
