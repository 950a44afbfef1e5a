"""Writing packs. docs/formats.md describes them."""

import itertools
from collections.abc import Callable
from pathlib import Path

import msgspec
import zstandard

from colibrid.common.durable import durable_file
from colibrid.common.sizes import round_up
from colibrid.convert.scanning import in_order
from colibrid.formats.blocks import Blocks, ChecksumBlock
from colibrid.formats.packs import FRAMES_KEY, expert_name
from colibrid.formats.safetensors import Entry, encode_header
from colibrid.ipc.protocol import PAGE_BYTES
from colibrid.storage.copies import Copy

# Weights have no repeats to find, so all the gain is in entropy coding, which every level from 1 has.
ZSTD_LEVEL = 1


def _header(sizes: dict[str, int], frames: dict[str, list[int]], metadata: dict[str, str], at_least: int = 0) -> bytes:
    edges = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
    entries = {name: Entry("U8", (end - start,), (start, end)) for name, (start, end) in zip(sizes, edges, strict=True)}
    return encode_header(entries, metadata | {FRAMES_KEY: msgspec.json.encode(frames).decode()}, PAGE_BYTES, at_least)


def _stored_forms(copy: Copy, block: ChecksumBlock, compress: bool) -> tuple[memoryview, bytes | memoryview]:
    """The block, and its frame if that is any smaller."""
    raw = copy.read_alone(block)
    frame = zstandard.compress(raw, ZSTD_LEVEL) if compress else raw
    return raw, frame if len(frame) < len(raw) else raw


def write_pack(
    path: Path,
    source: Copy,
    blocks: Blocks,
    experts: list[int],
    *,
    compress: bool,
    metadata: dict[str, str],
    advance: Callable[[int], None],
) -> None:
    names = {
        each: expert_name(blocks.manifest.experts[each].layer, blocks.manifest.experts[each].index) for each in experts
    }
    cuts = {expert: source.blocks_of(expert) for expert in experts}
    sizes = {names[expert]: blocks.layouts[expert].end for expert in experts}
    # The header comes first but is known last. Reserve its size with nothing compressed, when its numbers are longest.
    header_bytes = len(_header(sizes, {names[each]: [cut.nbytes for cut in cuts[each]] for each in experts}, metadata))
    forms = in_order(lambda block: _stored_forms(source, block, compress), itertools.chain(*cuts.values()))
    frames: dict[str, list[int]] = {}
    with durable_file(path) as file:
        file.seek(header_bytes)
        for expert, name in names.items():
            raws, stored = zip(*itertools.islice(forms, len(cuts[expert])), strict=True)
            packed_bytes = sum(map(len, stored))
            if round_up(packed_bytes, PAGE_BYTES) < sum(map(len, raws)):
                frames[name] = list(map(len, stored))
                sizes[name] = round_up(packed_bytes, PAGE_BYTES)
                file.writelines([*stored, bytes(-packed_bytes % PAGE_BYTES)])
            else:
                for raw in raws:
                    file.writelines([raw, bytes(-len(raw) % PAGE_BYTES)])
            advance(blocks.layouts[expert].end)
        file.seek(0)
        file.write(_header(sizes, frames, metadata, header_bytes))


def by_layer(blocks: Blocks, experts: list[int]) -> dict[int, list[int]]:
    grouped = itertools.groupby(sorted(experts), lambda expert: blocks.manifest.experts[expert].layer)
    return {layer: list(members) for layer, members in grouped}
