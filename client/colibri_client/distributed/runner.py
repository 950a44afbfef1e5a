"""A loaded model whose layers run on a cluster."""

import logging
from contextlib import ExitStack, closing

import numpy as np
from numpy.typing import NDArray

from colibri_client.distributed.engine import ClusterEngine
from colibri_client.distributed.pipeline import Pipeline
from colibri_client.engine.engine import Engine
from colibri_client.engine.runner import Runner
from colibri_client.engine.scheduler import MAX_LOSSES
from colibrid.common.errors import ColibriError, NodeLostError
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection

log = logging.getLogger(__name__)


class ClusterRunner(Runner):
    def _open(self, connection: Connection) -> tuple[protocol.Attached, Engine]:
        if connection.ask(protocol.Find(self.name), protocol.ModelInfo).task != "generation":
            return super()._open(connection)  # A model that embeds is small, and runs here.
        for _ in range(MAX_LOSSES):
            try:
                return self._open_on_cluster(connection)
            except NodeLostError as error:
                log.warning("Warning: %s. Starting again.", error)
        raise ColibriError(f"can't load {self.name}: the cluster lost a machine {MAX_LOSSES} times in a row")

    def _open_on_cluster(self, connection: Connection) -> tuple[protocol.Attached, Engine]:
        with ExitStack() as on_failure:
            pipeline = on_failure.enter_context(closing(Pipeline(self.socket, self.name)))
            request = protocol.Attach(self.name, (pipeline.ends.start, pipeline.ends.stop))
            attached = connection.ask(request, protocol.Attached)
            engine = ClusterEngine(connection, attached, self._threads, pipeline)
            on_failure.pop_all()
        return attached, engine

    @property
    def has_lost_daemon(self) -> bool:
        """A closed engine may only mean that the cluster is short of machines, and a user can mend that."""
        return False

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        for _ in range(MAX_LOSSES):
            try:
                return super().logits(tokens)
            except NodeLostError as error:
                log.warning("Warning: %s. Starting again.", error)
                self.engine.close()
        raise ColibriError(f"the cluster lost a machine {MAX_LOSSES} times in a row")
