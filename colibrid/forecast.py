"""Whether a model fits a budget, and about how fast it would decode. Arithmetic only: the caller measures."""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from colibri_kernels.encodings import ENCODINGS
from colibrid.convert.presets import INT8, PRESETS
from colibrid.formats.blocks import Blocks, block_bytes_for
from colibrid.formats.families import FAMILIES, Grid, count_in
from colibrid.policy.placement import Placement
from colibrid.policy.slabs import Shelf
from colibrid.protocol import PAGE_BYTES
from colibrid.sizes import round_up
from colibrid.tiers.copies import FRAME_BUFFERS
from colibrid.tiers.resident import shelf_for

# From Granite; docs/performance.md sets the estimates beside measurements.
BANDWIDTH_USED = 0.75  # of the memory's, by the kernels
UNHIDDEN_SHARE = 0.4  # of the shorter of computing and reading, which the longer fails to hide
SECONDS_PER_MISS = 0.0005  # of messages and bookkeeping
_MAX_WIDTH = 1 << 24


class Shape(NamedTuple):
    shelf: Shelf
    dense_bytes_per_token: int
    experts_per_token: int  # in all layers


class Forecast(Struct):
    fits: bool
    budget_bytes: int
    minimum_bytes: int
    whole_bytes: int  # the budget at which nothing is read twice
    dense_bytes: int
    cache_bytes: int
    expert_bytes: int  # of one, on average
    experts_total: int
    experts_in_ram: int
    share_in_ram: float
    read_bytes_per_token: int
    tokens_per_second: float


def shape_of_files(blocks: Blocks) -> Shape:
    manifest = blocks.manifest
    # A token reads one row of the embeddings, unless they are the head too.
    unread = ("embed_tokens.weight",) if "lm_head.weight" in manifest.dense else ()
    dense_bytes = sum(tensor.nbytes for name, tensor in manifest.dense.items() if not name.endswith(unread))
    return Shape(shelf_for(blocks), dense_bytes, manifest.top_k * len(manifest.layers))


def shape_after_pull(config: dict[str, object], grid: Grid, checkpoint_bytes: int, quant: str, origin: str) -> Shape:
    """From a checkpoint's config and size alone. What isn't an expert or the vocabulary is taken for attention."""
    keys = ("hidden_size", FAMILIES[grid.family].expert_width_key, "vocab_size")
    dim, width, vocabulary = (count_in(config, key, _MAX_WIDTH, origin) for key in keys)
    experts, preset = len(grid.layers) * len(grid.experts), PRESETS[quant]
    tables = 1 if config.get("tie_word_embeddings") else 2
    known_rows = 3 * experts * width + tables * vocabulary  # most of any such model, so they give its precision away
    weights = checkpoint_bytes // (4 if checkpoint_bytes >= 4 * known_rows * dim else 2)
    other_rows = max(0, weights // dim - known_rows)
    table_bytes = ENCODINGS[INT8].nbytes((vocabulary, dim))
    per_token = ENCODINGS[preset.layers].nbytes((other_rows, dim)) + table_bytes
    expert_bytes = round_up(3 * ENCODINGS[preset.experts].nbytes((width, dim)), PAGE_BYTES)
    buffer_bytes = FRAME_BUFFERS * block_bytes_for(expert_bytes)
    shelf = Shelf(per_token + (tables - 1) * table_bytes + buffer_bytes, [expert_bytes] * experts, len(grid.layers))
    return Shape(shelf, per_token, grid.top_k * len(grid.layers))


def forecast(shape: Shape, budget_bytes: int, memory_rate: float, drive_rate: float) -> Forecast:
    shelf, total = shape.shelf, len(shape.shelf.slots)
    minimum = Placement.minimum_bytes([shelf])
    members = [int(np.count_nonzero(shelf.slot_bytes == each.slot_bytes)) for each in shelf.classes]
    all_slabs = sum(
        -(-n // each.slots_per_slab) * each.slab_bytes for n, each in zip(members, shelf.classes, strict=True)
    )
    cache_bytes = min(
        all_slabs, max(0, budget_bytes - shelf.fixed_bytes) // shelf.largest_slab_bytes * shelf.largest_slab_bytes
    )
    if budget_bytes >= shelf.fixed_bytes + all_slabs:
        cache_bytes = all_slabs
    in_ram, expert_bytes = total * cache_bytes // all_slabs, int(shelf.slot_bytes.mean())
    # Granite's replayed misses follow this within a few points. A model with a more even router would miss more.
    read_bytes = (1 - in_ram / total) ** 2 * shape.experts_per_token * expert_bytes
    computing = (shape.dense_bytes_per_token + shape.experts_per_token * expert_bytes) / (BANDWIDTH_USED * memory_rate)
    shorter, longer = sorted((computing, read_bytes / drive_rate))
    fits = budget_bytes >= minimum
    speed = 1 / (longer + UNHIDDEN_SHARE * shorter + SECONDS_PER_MISS * read_bytes / expert_bytes) if fits else 0.0
    sizes = (budget_bytes, minimum, shelf.fixed_bytes + all_slabs, shelf.fixed_bytes, cache_bytes, expert_bytes)
    return Forecast(fits, *sizes, total, in_ram, in_ram / total, int(read_bytes), float(f"{speed:.2g}"))
