"""Which recorded passes are kept. Recording one takes a thousand calls of the driver, and keeping one takes VRAM."""

import time
from collections.abc import Callable
from typing import NamedTuple

from colibri_client.gpu.recording import GpuPass
from colibri_client.runtime.batch import BatchShape
from colibri_kernels.cuda.tuning import VECTOR_MAX_TOKENS

KEPT_PASSES = 24
# A large pass has borrowed much from the experts. Only a server, which alternates short parts of a prompt with
# decoding, has a use for one after a small pass.
LARGEST_KEPT_TOKENS = 512
UNUSED_SECONDS = 2


class PassKey(NamedTuple):
    shape: BatchShape
    context: int
    is_resident: bool

    @property
    def is_large(self) -> bool:
        return self.shape.tokens > VECTOR_MAX_TOKENS

    def is_kept_after(self, latest: "PassKey") -> bool:
        if self == latest or not self.is_large:
            return True
        if latest.is_large:
            return self.shape.is_mtp != latest.shape.is_mtp
        return self.shape.tokens <= LARGEST_KEPT_TOKENS


class PassCache:
    def __init__(self, record: Callable[[PassKey], GpuPass]) -> None:
        self._record = record
        self._passes: dict[PassKey, GpuPass] = {}  # the latest last

    def get(self, key: PassKey) -> GpuPass:
        self._drop([other for other in self._passes if not other.is_kept_after(key)])
        if key in self._passes:
            self._passes[key] = self._passes.pop(key)
        else:
            self._drop(list(self._passes)[: 1 - KEPT_PASSES])
            self._passes[key] = self._record(key)
        return self._passes[key]

    def drop_unused(self) -> None:
        cutoff = time.monotonic() - UNUSED_SECONDS
        self._drop([key for key, each in self._passes.items() if key.is_large and each.finished_at < cutoff])

    def clear(self) -> None:
        self._drop(list(self._passes))

    def _drop(self, keys: list[PassKey]) -> None:
        for key in keys:
            self._passes.pop(key).close()
