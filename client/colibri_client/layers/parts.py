"""What a family is built from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from colibri_client.layers.norm import InputNorm, RmsNorm
from colibri_kernels.common.layout import PAGE_BYTES, Floats1D, Ints2D
from colibri_kernels.ops import Buffer, OpList, Table, Weight
from colibri_kernels.ops.attention import KVRegion
from colibri_kernels.ops.mixture import PrefetchHint
from colibrid.common.sizes import round_up
from colibrid.common.tasks import Task


class Sublayer(Protocol):
    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        """Record `total += scale * sublayer(norm(residual))`. `total` and `residual` are usually one buffer."""


@runtime_checkable
class WritesKV(Protocol):
    """A sublayer of attention that can store its KV state and do no more."""

    def write_kv(self, ops: OpList, residual: Buffer) -> object: ...


class Outputs(NamedTuple):
    """Where a recorded pass leaves its results."""

    logits: Buffer
    states: Buffer | None  # hidden states, for an MTP head


class Lookup(Protocol):
    """An input of a pass: for each token, some rows of a table, end to end."""

    table: Table
    scale: float  # of the table's values

    def input(self, tokens: int) -> Buffer: ...

    def rows_for(self, earlier: list[int], tokens: list[int]) -> Ints2D:
        """The numbers of each token's rows. `earlier` are the sequence's tokens before these."""


class DenseWeights(Protocol):
    """Finds tensors by their names in a checkpoint, and refuses one that has another shape."""

    def __contains__(self, name: str) -> bool: ...

    def shape_of(self, name: str) -> tuple[int, ...]: ...

    def matrix(self, name: str, rows: int, columns: int) -> Weight: ...

    def vector(self, name: str, length: int) -> Floats1D: ...

    def tensor(self, name: str, *shape: int) -> NDArray[np.float32]: ...

    def integers(self, name: str, *shape: int) -> NDArray[np.int64]: ...

    def table(self, name: str, columns: int) -> Table: ...


class ExpertWeights(Protocol):
    def __contains__(self, layer: int) -> bool: ...

    def load_layer(self, layer: int, count: int, model_dim: int, hidden_dim: int) -> bool:
        """Refuse a layer whose experts have another number or shape. Return whether gate and up are interleaved."""


class PredictsRouting(Protocol):
    def predict(self, tokens: int, residual: Buffer) -> PrefetchHint: ...


class KVLayout:
    """While the model is built, each layer reserves its part of a KV block, or of the recurrent state."""

    def __init__(self, is_quantised: bool) -> None:
        # Unquantised models are held to a float32 reference, which 16 bits would miss.
        self.encoding = "f16" if is_quantised else "f32"
        self._value_bytes = 2 if is_quantised else 4
        self.block_bytes = 0
        self.recurrent_bytes = 0
        self.windowed: list[range] = []  # the bytes of layers that have a sliding window
        self.longest_window = 0

    def reserve(self, values: int, window: int | None = None) -> KVRegion:
        offset = self.block_bytes
        self.block_bytes += values * self._value_bytes
        if window:
            follows_another = self.windowed and self.windowed[-1].stop == offset
            self.windowed.append(range(self.windowed.pop().start if follows_another else offset, self.block_bytes))
            self.longest_window = max(self.longest_window, window)
        return KVRegion(self.encoding, offset)

    def start_page(self) -> None:
        """Call this before a layer with a window. Only whole pages of one can be freed."""
        self.block_bytes = round_up(self.block_bytes, PAGE_BYTES)

    def reserve_recurrent(self, values: int) -> int:
        """Return their offset. They are always float32, since their rounding errors add up from token to token."""
        offset = self.recurrent_bytes
        self.recurrent_bytes += 4 * values
        return offset


@dataclass(frozen=True)
class Parts:
    """What every layer is built on: the dense weights, the experts, and the layout of a KV block."""

    weights: DenseWeights
    experts: ExpertWeights
    kv: KVLayout
    task: Task = "generation"
    stage: range | None = None  # A pipeline stage's layers. The one after the last is the embeddings and the head.
    moe_layers: dict[int, PredictsRouting] = field(default_factory=dict)  # each enters itself, by its number
    lookups: list[Lookup] = field(default_factory=list)  # likewise

    def has_layer(self, number: int) -> bool:
        return self.stage is None or number in self.stage


@dataclass(frozen=True)
class Layer:
    """One layer's tensors, by the names that follow its number."""

    parts: Parts
    number: int
    dim: int
    eps: float
    norm_offset: float = 0.0  # added to the weights of norms. Some families store them less 1
    replaced_norms: Mapping[str, InputNorm] = field(default_factory=dict)

    def name_of(self, ending: str) -> str:
        return f"model.layers.{self.number}.{ending}"

    def has(self, name: str) -> bool:
        return self.has_tensor(f"{name}.weight")

    def has_tensor(self, whole_name: str) -> bool:
        return self.name_of(whole_name) in self.parts.weights

    @property
    def has_experts(self) -> bool:
        return self.number in self.parts.experts

    def matrix(self, name: str, rows: int, columns: int | None = None) -> Weight:
        return self.parts.weights.matrix(self.name_of(f"{name}.weight"), rows, columns or self.dim)

    def vector(self, whole_name: str, length: int) -> Floats1D:
        return self.parts.weights.vector(self.name_of(whole_name), length)

    def tensor(self, whole_name: str, *shape: int) -> NDArray[np.float32]:
        return self.parts.weights.tensor(self.name_of(whole_name), *shape)

    def norm(self, name: str, width: int | None = None) -> RmsNorm:
        return RmsNorm(self.vector(f"{name}.weight", width or self.dim), self.eps).plus(self.norm_offset)

    def input_norm(self, name: str) -> InputNorm:
        return self.replaced_norms[name] if name in self.replaced_norms else self.norm(name)
