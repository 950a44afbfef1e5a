"""From an importance matrix to how each matrix of a checkpoint is rounded."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from colibrid.common.errors import ColibriError
from colibrid.convert.presets import KEPT_AS
from colibrid.formats.families import FAMILIES, gguf_architecture
from colibrid.formats.imatrix import Entry, read_imatrix
from colibrid.formats.manifest import EXPERT_MATRICES, Manifest
from colibrid.ipc.protocol import matrix_names

Floats = NDArray[np.float32]

# Statistics from this many tokens count as much as the guess that all columns matter alike.
_PRIOR_TOKENS = 16
_LEAST_IMPORTANCE = 0.01  # of the mean. Other text may use a column that this text never did


class Rounding(NamedTuple):
    """A matrix is multiplied by the gains, and each weight's squared error then counts by its column's importance."""

    importance: Floats | None = None
    row_gains: Floats | None = None
    column_gains: Floats | None = None


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class Importance:
    """Refuses a file that was made for a model of other shapes."""

    def __init__(self, path: Path, checkpoint: Manifest) -> None:
        self._path = path
        # A 4-bit source may be kept as it is, and then no factor can be moved into it.
        may_be_kept = any(x.encoding in KEPT_AS for expert in checkpoint.experts for x in expert.matrices.values())
        self._may_rescale = FAMILIES[checkpoint.family].has_linear_up and not may_be_kept
        architecture = gguf_architecture(checkpoint.family)
        named = {architecture.our_name(name): (name, entry) for name, entry in read_imatrix(path).items()}
        self._entries: dict[str, Entry] = {}
        self.lacking = 0  # layers of experts that the file has nothing for
        for name, tensor in checkpoint.dense.items():
            if name in named and len(tensor.shape) == 2 and not name.endswith(architecture.reordered_columns):
                self._add(name, *named[name], 1, tensor.shape[1])
        experts = len(checkpoint.experts) // max(1, len(checkpoint.layers))
        for first in checkpoint.experts[:: experts or 1]:
            for matrix, stored_as in zip(EXPERT_MATRICES, matrix_names(first.matrices), strict=True):
                name = _stack_name(first.layer, matrix)
                joined = named.get(_stack_name(first.layer, "gate_up")) if matrix != "down" else None
                if found := named.get(name) or joined:
                    self._add(name, *found, experts, first.matrices[stored_as].shape[1])
            is_needed = first.layer != checkpoint.mtp_layer
            self.lacking += is_needed and _stack_name(first.layer, "down") not in self._entries
        if not self._entries or (experts and self.lacking == len(checkpoint.main_layers)):
            raise ColibriError(f"{path} is for another model: it has nothing for this one's feed-forward weights")

    def _add(self, ours: str, theirs: str, entry: Entry, stacked: int, columns: int) -> None:
        if entry.sums.size != stacked * columns or (entry.counts is not None and entry.counts.size not in (1, stacked)):
            raise ColibriError(
                f"{self._path} is for another model: it has {entry.sums.size} values for {theirs:.100}, and this model "
                f"needs {stacked * columns}"
            )
        if not all(np.isfinite(each).all() and each.min() >= 0 for each in entry if each is not None):
            raise ColibriError(f"{self._path} is damaged: {theirs:.100} has values that no sum of squares can have")
        # A file that was converted from an older one has one count for all experts, and it counts batches.
        counts = entry.counts if entry.counts is not None and entry.counts.size == stacked else None
        self._entries[ours] = Entry(entry.sums.reshape(stacked, columns), counts)

    def _of(self, name: str, index: int = 0) -> Floats | None:
        """Each column's importance, with a mean of about 1."""
        entry = self._entries.get(name)
        if entry is None or not entry.sums[index].any():
            return None
        trust = 1.0 if entry.counts is None else entry.counts[index] / (entry.counts[index] + _PRIOR_TOKENS)
        sums = entry.sums[index].astype(np.float64)
        return np.asarray(np.maximum(trust * sums / sums.mean() + 1 - trust, _LEAST_IMPORTANCE), np.float32)

    def of_dense(self, name: str) -> Rounding:
        return Rounding(self._of(name))

    def of_expert(self, layer: int, index: int, matrix: str) -> Rounding:
        """Columns of `down` that matter more are made larger, so that they are rounded more finely.

        The rows of `up` that feed them are made as much smaller. That costs nothing, as each row has its own scales.
        """
        importance = self._of(_stack_name(layer, matrix), index)
        hidden = self._of(_stack_name(layer, "down"), index)
        if matrix == "gate" or hidden is None or not self._may_rescale:
            return Rounding(importance)
        gains = np.sqrt(np.sqrt(hidden))  # with this power, the weighted error is least
        if matrix == "up":
            return Rounding(importance, row_gains=np.reciprocal(gains))
        return Rounding(hidden / gains**2, column_gains=gains)


def _stack_name(layer: int, matrix: str) -> str:
    return f"model.layers.{layer}.experts.{matrix}"
