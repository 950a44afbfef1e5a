"""Whether a model fits a budget, and about how fast it would decode. Arithmetic only: the caller measures."""

import copy
import math
from typing import NamedTuple

from msgspec import Struct

from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.cache.arena import table_bytes
from colibrid.cache.resident import expert_cache_for
from colibrid.common.sizes import round_up
from colibrid.convert.plan import plan_shards
from colibrid.convert.presets import preset_named
from colibrid.formats.blocks import Blocks, block_bytes_for
from colibrid.formats.manifest import FLOATS, Manifest
from colibrid.gpu.slots import slot_for
from colibrid.ipc.protocol import KV_BLOCK_TOKENS, Windows
from colibrid.planning.vram_split import VramShape, split_vram, vram_shape
from colibrid.policy.placement import SHORT_CONVERSATION_TOKENS, Placement
from colibrid.policy.slabs import HUGE_PAGE_BYTES, ExpertCache
from colibrid.storage.copies import frame_buffer_bytes

# From Granite; docs/performance.md sets the estimates beside measurements.
BANDWIDTH_USED = 0.75  # the share of memory bandwidth that the kernels reach
UNHIDDEN_SHARE = 0.4  # Computing and reading overlap, except for this share of the shorter one.
SECONDS_PER_MISS = 0.0005  # of messages and bookkeeping
# Codebooks take so long to look up that the cores may be the limit, and not the memory. These are the billions of
# weights that one core multiplies in a second: with byte permutes on a Zen 4, and about so many with a Zen 3's gathers.
_LOOKUP_RATES = {
    "gguf-iq1_s-v1": (23, 10),
    "gguf-iq1_m-v1": (20, 8),
    "gguf-iq2_xxs-v1": (31, 9),
    "gguf-iq2_xs-v1": (23, 9),
    "gguf-iq2_s-v1": (21, 8),
    "gguf-iq3_xxs-v1": (25, 6),
    "gguf-iq3_s-v1": (21, 6),
}


class Cpu(NamedTuple):
    cores: int
    has_byte_permutes: bool


class WindowShape(NamedTuple):
    token_bytes: int = 0  # of a token's KV state, which are freed once the sliding windows have passed it
    tokens: int = 0  # for which a sequence keeps those


class ModelShape(NamedTuple):
    cache: ExpertCache
    dense_bytes_per_token: int
    experts_per_token: int  # in all layers
    vram: VramShape
    encoding: str = ""  # that of most experts, or of a dense model's MLPs
    windows: WindowShape = WindowShape()


class ExpertsByTier(Struct):
    total: int
    vram: int
    ram: int  # beside those


class Forecast(Struct):
    fits: bool
    ram_budget_bytes: int
    min_ram_bytes: int
    full_ram_bytes: int  # the budget at which nothing is read twice
    dense_bytes: int
    cache_bytes: int
    expert_bytes: int  # of one, on average
    experts: ExpertsByTier
    vram_budget_bytes: int
    vram_problem: str | None
    vram_dense_bytes: int
    gpu_layers: int
    cpu_layers: int
    read_bytes_per_token: int
    tokens_per_second: float
    kv_bytes_per_token: int
    max_kv_tokens: int  # with the smallest possible expert cache
    window_bytes: int  # that a long sequence takes beside that, for its sliding windows
    recurrent_bytes: int  # of one copy of a sequence's recurrent state, or of a snapshot
    context_tokens: int  # of the conversation that is planned for
    context_bytes: int  # of its state


def _read_by_each_token(manifest: Manifest, dense_sizes: dict[str, int]) -> tuple[int, int]:
    """Dense bytes, and experts. A token reads one row of the embeddings, unless they are the head too."""
    unread: tuple[str, ...] = (f"model.layers.{manifest.mtp_layer}.",)
    if "lm_head.weight" in manifest.dense:
        unread += ("model.embed_tokens.",)
    dense_bytes = sum(nbytes for name, nbytes in dense_sizes.items() if not name.startswith(unread))
    for layer, state in enumerate(manifest.state.layers):
        if state.passes > 1:
            layer_bytes = sum(
                nbytes for name, nbytes in dense_sizes.items() if name.startswith(f"model.layers.{layer}.")
            )
            dense_bytes += (state.passes - 1) * layer_bytes
    return dense_bytes, manifest.top_k * sum(map(manifest.state.passes_of, manifest.main_layers))


def _windows_of(manifest: Manifest, is_quantised: bool | None = None) -> WindowShape:
    windowed_bytes = manifest.kv_token_bytes(is_quantised, only_windowed=True) * KV_BLOCK_TOKENS
    windows = Windows(((0, windowed_bytes),), math.ceil((manifest.state.window - 1) / KV_BLOCK_TOKENS))
    token_bytes = windows.freed_bytes(manifest.kv_token_bytes(is_quantised) * KV_BLOCK_TOKENS) // KV_BLOCK_TOKENS
    return WindowShape(token_bytes, windows.whole_blocks * KV_BLOCK_TOKENS)


def shape_of_files(blocks: Blocks) -> ModelShape:
    sizes = {name: tensor.nbytes for name, tensor in blocks.manifest.dense.items()}
    slots = [slot_for(layout.placed).nbytes for layout in blocks.expert_layouts]
    in_vram = vram_shape(blocks.manifest, sizes, slots)
    encoding = blocks.manifest.main_encoding
    read = _read_by_each_token(blocks.manifest, sizes)
    return ModelShape(expert_cache_for(blocks), *read, in_vram, encoding, _windows_of(blocks.manifest))


def shape_after_pull(checkpoint: Manifest, quant: str) -> ModelShape:
    dense, layers, _ = plan_shards(checkpoint, preset_named(quant))
    count = len(checkpoint.experts) // max(1, len(layers))
    expert_bytes = [(layer.nbytes - len(layer.header)) // count for layer in layers for _ in range(count)]
    fixed_bytes = table_bytes(len(expert_bytes)) + dense.nbytes
    fixed_bytes += frame_buffer_bytes(block_bytes_for(max(expert_bytes)) if expert_bytes else 0)
    sizes = {each.name: each.nbytes for each in dense.contents}
    is_quantised = quant not in FLOATS
    token_bytes = checkpoint.kv_token_bytes(is_quantised)
    recurrent_bytes = checkpoint.state.recurrent_bytes
    return ModelShape(
        ExpertCache(fixed_bytes, expert_bytes, len(layers), token_bytes, recurrent_bytes=recurrent_bytes),
        *_read_by_each_token(checkpoint, sizes),
        vram_shape(checkpoint, sizes, expert_bytes),
        windows=_windows_of(checkpoint, is_quantised),
    )


def scaled(shape: ModelShape, ratio: float, encoding: str) -> ModelShape:
    """The same model in another encoding, with every weight larger or smaller by `ratio`."""

    def times(nbytes: int) -> int:
        return math.ceil(nbytes * ratio)

    cache = shape.cache
    layers = len({layer for layer, _ in shape.vram.experts})
    slots = [times(each) for each in cache.slot_bytes.tolist()]
    in_vram = shape.vram._replace(
        groups=[each._replace(slot=each.slot._replace(nbytes=times(each.slot.nbytes))) for each in shape.vram.groups],
        experts=[(layer, times(nbytes)) for layer, nbytes in shape.vram.experts],
    )
    return ModelShape(
        ExpertCache(
            times(cache.fixed_bytes), slots, layers, cache.kv_token_bytes, recurrent_bytes=cache.recurrent_bytes
        ),
        times(shape.dense_bytes_per_token),
        shape.experts_per_token,
        in_vram,
        encoding,
        shape.windows,
    )


def _lookup_rate(encoding: str, cpu: Cpu | None) -> float:
    """The bytes of this encoding that the cores can multiply in a second, if its codebook limits that."""
    if cpu is None or encoding not in _LOOKUP_RATES:
        return math.inf
    by_permutes, by_gathers = _LOOKUP_RATES[encoding]
    columns, nbytes = ENCODINGS[encoding].unit
    return cpu.cores * (by_permutes if cpu.has_byte_permutes else by_gathers) * 1e9 * nbytes / columns


def _state_bytes(shape: ModelShape, tokens: int) -> int:
    tokens = round_up(tokens, KV_BLOCK_TOKENS)
    freed_bytes = shape.windows.token_bytes * max(0, tokens - shape.windows.tokens)
    return shape.cache.sequence_bytes(tokens) - freed_bytes


def forecast(
    shape: ModelShape,
    budget_bytes: int,
    memory_rate: float,
    drive_rate: float,
    vram_bytes: int = 0,
    vram_rate: float = 1.0,
    cpu: Cpu | None = None,
    context: int | None = None,
) -> Forecast:
    """For a conversation of `context` tokens, or else for a short one."""
    cache = shape.cache
    total = len(cache.slots)
    long_bytes = _state_bytes(shape, context) if context else 0
    split = split_vram(shape.vram, vram_bytes, long_bytes)
    in_vram = split.experts
    if in_vram:  # experts go there through a buffer
        cache = copy.copy(cache)
        cache.fixed_bytes += round_up(int(cache.slot_bytes.max()), HUGE_PAGE_BYTES)
    minimum = max(Placement.minimum_bytes([cache]), Placement.weight_bytes([cache]) + long_bytes)
    kv_bytes = minimum - Placement.weight_bytes([cache])
    room_bytes = max(0, budget_bytes - cache.fixed_bytes - kv_bytes)
    all_slabs = shape.cache.full_bytes - shape.cache.fixed_bytes
    cache_bytes = all_slabs
    if room_bytes < all_slabs:
        cache_bytes = room_bytes // cache.largest_slab_bytes * cache.largest_slab_bytes
    in_ram = expert_bytes = 0
    misses = 0.0  # for each token
    if total:
        in_ram = min(total - in_vram, total * cache_bytes // all_slabs)
        expert_bytes = int(cache.slot_bytes.mean())
        # Granite's replayed misses follow this within a few points. A model with a more even router would miss more.
        misses = (1 - (in_ram + in_vram) / total) ** 2 * shape.experts_per_token
    read_bytes = misses * expert_bytes
    cpu_rate = BANDWIDTH_USED * memory_rate
    main_rate = min(cpu_rate, _lookup_rate(shape.encoding, cpu))
    used_expert_bytes = shape.experts_per_token * expert_bytes
    # The CPU computes the experts that are not in VRAM while the card computes the others.
    outside_vram = (1 - in_vram / max(1, total)) ** 2
    on_card = split.seconds_for((1 - outside_vram) * used_expert_bytes, vram_rate)
    computing = max(outside_vram * used_expert_bytes / main_rate, on_card) + split.dense_seconds(vram_rate)
    dense_rate = cpu_rate if total else main_rate  # beside experts, dense weights mostly have more bits
    computing += max(0, shape.dense_bytes_per_token - split.dense_bytes_per_token) / dense_rate
    computing += 2 * cache.recurrent_bytes / cpu_rate  # every token reads it and writes it
    attended_bytes = max(0, long_bytes - cache.sequence_bytes(0))  # every token reads the KV state of those before it
    computing += split.seconds_for(split.gpu_share * attended_bytes, vram_rate)
    computing += (1 - split.gpu_share) * attended_bytes / cpu_rate
    shorter, longer = sorted((computing, read_bytes / drive_rate))
    fits = budget_bytes >= minimum
    speed = 1 / (longer + UNHIDDEN_SHARE * shorter + SECONDS_PER_MISS * misses) if fits else 0.0
    room_for_tokens = max(0, budget_bytes - Placement.weight_bytes([cache]) - cache.sequence_bytes(0))
    token_bytes = cache.kv_token_bytes - shape.windows.token_bytes
    window_bytes = shape.windows.token_bytes * shape.windows.tokens
    within_window = room_for_tokens // max(1, cache.kv_token_bytes)
    return Forecast(
        fits=fits,
        ram_budget_bytes=budget_bytes,
        min_ram_bytes=minimum,
        full_ram_bytes=cache.fixed_bytes + kv_bytes + all_slabs,
        dense_bytes=cache.fixed_bytes,
        cache_bytes=cache_bytes,
        expert_bytes=expert_bytes,
        experts=ExpertsByTier(total, in_vram, in_ram),
        vram_budget_bytes=vram_bytes,
        vram_problem=split.problem,
        vram_dense_bytes=split.dense_bytes,
        gpu_layers=split.gpu_layers,
        cpu_layers=split.cpu_layers,
        read_bytes_per_token=int(read_bytes),
        tokens_per_second=float(f"{speed:.2g}"),
        kv_bytes_per_token=token_bytes,
        max_kv_tokens=max(within_window, (room_for_tokens - window_bytes) // max(1, token_bytes)),
        window_bytes=window_bytes,
        recurrent_bytes=cache.recurrent_bytes,
        context_tokens=context or SHORT_CONVERSATION_TOKENS,
        context_bytes=long_bytes or kv_bytes,
    )
