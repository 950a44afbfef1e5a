"""These tests start real Ray nodes, on loopback."""

from contextlib import ExitStack, closing

import pytest

from tests.support import tiny
from tests.support.ray_nodes import RayNode


@pytest.fixture
def node(tmp_path):
    """Makes a machine that is in no cluster yet."""
    with ExitStack() as resources:
        yield lambda name: resources.enter_context(closing(RayNode(tmp_path, name)))


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """The first is the head, and has the model `m`. Its `line` joins it."""
    folder = tmp_path_factory.mktemp("cluster")
    with ExitStack() as resources:
        head, *others = nodes = [
            resources.enter_context(closing(RayNode(folder, x))) for x in ("attic", "study", "shed")
        ]
        head.line = head.start()
        for other in others:
            other.join(head.line)
        model = tiny.write_model(folder / "m", **tiny.QWEN35 | tiny.WITH_HEAD | {"max_position_embeddings": 8192})
        head.colibrid("add", model)
        yield nodes
