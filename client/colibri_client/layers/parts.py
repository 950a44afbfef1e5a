"""What a family is built from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from colibri_client.experts.dispatch import Experts
from colibri_client.experts.misses import Prediction
from colibri_client.layers.norm import RmsNorm
from colibri_client.runtime.batch import Batch
from colibri_client.runtime.kv import BlockLayout
from colibri_client.runtime.weights import Weights
from colibri_kernels.common.layout import Floats1D, Floats2D
from colibri_kernels.ops import Matrix


class Sublayer(Protocol):
    def record(self, batch: Batch, residual: Floats2D, scale: float, total: Floats2D) -> None:
        """Record `total += scale * sublayer(norm(residual))`. `total` and `residual` are usually one array."""


@dataclass(frozen=True)
class Parts:
    """What every layer is built on: the dense weights, the experts, and the layout of a KV block."""

    weights: Weights
    experts: Experts
    kv: BlockLayout
    # By layer: a function that records the prediction of its experts from an earlier residual.
    predictors: dict[int, Callable[[Batch, Floats2D], Prediction]] = field(default_factory=dict)


@dataclass(frozen=True)
class Layer:
    """One layer's tensors, by the names that follow its number."""

    parts: Parts
    number: int
    dim: int
    eps: float

    def has(self, name: str) -> bool:
        return f"model.layers.{self.number}.{name}.weight" in self.parts.weights

    @property
    def has_experts(self) -> bool:
        return self.number in self.parts.experts

    def matrix(self, name: str, rows: int, columns: int | None = None) -> Matrix:
        return self.parts.weights.matrix(f"model.layers.{self.number}.{name}.weight", rows, columns or self.dim)

    def vector(self, whole_name: str, length: int) -> Floats1D:
        return self.parts.weights.vector(f"model.layers.{self.number}.{whole_name}", length)

    def norm(self, name: str, width: int | None = None) -> RmsNorm:
        return RmsNorm(self.vector(f"{name}.weight", width or self.dim), self.eps)
