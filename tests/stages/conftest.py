from contextlib import ExitStack, closing

import pytest

from tests.support import local_cluster
from tests.support.ray_nodes import Elsewhere


@pytest.fixture
def machines(sandbox, monkeypatch):
    """So many, which all use the caller's daemon."""
    sandbox.serve()
    return lambda count: local_cluster.use(
        monkeypatch, [local_cluster.Machine(f"n{n}", sandbox.home) for n in range(count)]
    )


@pytest.fixture
def others(sandbox, monkeypatch, tmp_path):
    """Machines with homes and daemons of their own, one for each budget."""
    with ExitStack() as resources:

        def start(*budgets):
            boxes = [resources.enter_context(closing(Elsewhere(tmp_path / f"home {n}"))) for n in range(len(budgets))]
            for box, ram in zip(boxes, budgets, strict=True):
                box.serve(ram)
            members = [local_cluster.Machine(f"n{n}", box.home) for n, box in enumerate(boxes)]
            return boxes, local_cluster.use(monkeypatch, members)

        yield start
