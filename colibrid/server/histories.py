"""Saves each model's heat in the index, so that a restart or a crash loses a few seconds of it at most."""

import logging
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

import lmdb
import numpy as np

from colibrid.cache.resident import ResidentModel
from colibrid.common.errors import ColibriError
from colibrid.formats.manifest import Manifest
from colibrid.policy.heat import History
from colibrid.server.registry import Registry
from colibrid.storage.index import Index
from colibrid.storage.usage_file import read_usage

log = logging.getLogger(__name__)


class Histories:
    """They are stored by name. Files that are touched or copied get a new identity, but their routing is the same."""

    def __init__(self, index: Index, registry: Registry) -> None:
        self._index = index
        self._registry = registry
        # A commit waits for a drive that may be busy. One thread also keeps loads behind the saves before them.
        self.thread = ThreadPoolExecutor(1, "colibrid-index")
        self._saved_updates: WeakKeyDictionary[ResidentModel, int] = WeakKeyDictionary()
        self._is_failing = False

    def load(self, names: list[str], manifest: Manifest) -> tuple[History | None, str | None]:
        """Run it on `thread`. Also returns why the folder's own usage file was left out, if it was."""
        stored = (self._index.history(name) for name in names)
        fitting = [history for history in stored if history and len(history.rates) == len(manifest.experts)]
        try:
            return max(fitting, key=lambda history: history.tokens, default=None) or read_usage(manifest), None
        except ColibriError as error:
            return None, f"{error}, so it is ignored"

    def save(self, model: ResidentModel) -> None:
        heat = model.cache.heat
        if heat.updates != self._saved_updates.get(model, 0) or self._is_failing:
            self._saved_updates[model] = heat.updates
            names = self._registry.names_of(model.whole.identity)
            self.thread.submit(self._write, names, model.whole, model.numbers, heat.history)

    def _write(self, names: list[str], whole: Manifest, numbers: slice, history: History) -> None:
        try:
            if len(history.rates) < len(whole.experts):  # A stage keeps what is known of the other layers.
                known, _ = self.load(names, whole)
                rates = known.rates.copy() if known else np.zeros(len(whole.experts))
                rates[numbers] = history.rates
                history = history._replace(rates=rates)
            self._index.put_history(names, history)
        except lmdb.Error as error:
            if not self._is_failing:
                log.warning("can't save what has been learned, and will keep trying: %s", error)
            self._is_failing = True
        else:
            self._is_failing = False

    def close(self) -> None:
        self.thread.shutdown()
