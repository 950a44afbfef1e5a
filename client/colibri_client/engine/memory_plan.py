"""How many generations fit in memory at once: their KV state in the daemon, and a pass's scratch in this process."""

from colibri_client.engine.capacity import Capacity
from colibri_client.engine.engine import Engine
from colibri_client.engine.scheduler import MAX_ACTIVE
from colibri_kernels.common.layout import KV_BLOCK, ceil_div
from colibrid.common.machine import available_memory
from colibrid.common.sizes import GIB

# Of the room for KV state. The rest holds the experts that are being read, and other clients' conversations.
KV_SHARE = 3 / 4
# If all the experts fit and leave at least this share of the room, KV state evicts none of them.
LEAST_SPARE_SHARE = 1 / 16
VRAM_SHARE = 1 / 2  # a card needs scratch too, and slots for the experts that are streamed to it
MAX_DECODE_BYTES = GIB
TYPICAL_TOKENS = 1024


def _kv_bytes(capacity: Capacity) -> int:
    """When experts are streamed, a byte saves more reads as KV state than as cache: a pass reads nearly all."""
    room = capacity.kv.max_bytes
    spare = room - capacity.expert_bytes
    limit = int(KV_SHARE * room)
    return min(limit, spare) if spare >= LEAST_SPARE_SHARE * room else limit


class MemoryLimits:
    """On a cluster, they are those of the daemon that has room for the fewest sequences."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        capacities = engine.capacities()
        tightest = min(capacities, key=lambda each: _kv_bytes(each) / each.kv.sequence_bytes(TYPICAL_TOKENS))
        self.kv = tightest.kv
        self.kv_bytes = _kv_bytes(tightest)
        # How many tokens of one pass may have logits. Those are float32, and the engine returns a copy.
        room = min(MAX_DECODE_BYTES, available_memory()[0] // 2)
        fitting = min(each.scratch_tokens(room, 2 * 4 * engine.decoder.vocabulary) for each in capacities)
        self.max_outputs = max(1, min(MAX_ACTIVE, fitting))

    @property
    def vram_blocks(self) -> float:
        on_cards = (each.vram_kv_blocks for each in self.engine.capacities() if each.vram_kv_blocks is not None)
        return min(on_cards, default=float("inf"))


class KVPlan:
    """Adds up the state of the engine's open sequences, and of those that are about to join them."""

    def __init__(self, limits: MemoryLimits, lengths: list[int]) -> None:
        """`lengths` has a number of tokens for each open sequence."""
        self._kv = kv = limits.kv
        self._free_bytes = limits.kv_bytes + limits.engine.shared_blocks() * kv.trimmed_block_bytes
        self._free_vram_blocks = VRAM_SHARE * limits.vram_blocks
        for tokens in lengths:
            self.add(tokens, 0)

    def _bytes(self, tokens: int, shared_tokens: int) -> int:
        return self._kv.sequence_bytes(tokens) - shared_tokens // KV_BLOCK * self._kv.trimmed_block_bytes

    def add(self, tokens: int, shared_tokens: int) -> None:
        self._free_bytes -= self._bytes(tokens, shared_tokens)
        self._free_vram_blocks -= ceil_div(tokens, KV_BLOCK)

    def has_room(self, tokens: int, shared_tokens: int) -> bool:
        fits_in_ram = self._bytes(tokens, shared_tokens) <= self._free_bytes
        return fits_in_ram and ceil_div(tokens, KV_BLOCK) <= self._free_vram_blocks

    @property
    def is_exceeded(self) -> bool:
        return self._free_bytes < 0 or self._free_vram_blocks < 0
