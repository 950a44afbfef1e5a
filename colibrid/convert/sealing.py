"""The last steps of a conversion: checksums, compression, and the label that makes the folder a model."""

from pathlib import Path

import xxhash
from msgspec.structs import replace

from colibrid.convert.packing import by_layer, write_pack
from colibrid.convert.scanning import compute_checksums
from colibrid.convert.storage import write_label
from colibrid.durable import write_durably
from colibrid.formats.blocks import Blocks
from colibrid.formats.converted import CHECKSUMS_FILE, LABEL_FILE, Label, read_shards
from colibrid.formats.mirrors import own_holding
from colibrid.formats.packs import FRAMES_KEY, layer_file
from colibrid.formats.safetensors import read_shard
from colibrid.sizes import format_size
from colibrid.terminal import progress_bar, say
from colibrid.tiers.copies import Copy


def _compress(folder: Path, blocks: Blocks) -> None:
    """Each layer's pack takes the place of its shard."""
    source, layers = Copy(own_holding(blocks), blocks), by_layer(blocks, list(range(blocks.dense)))
    paths = {layer: folder / layer_file(layer) for layer in layers}
    before = sum(layout.end for layout in blocks.layouts[:-1])
    with progress_bar("Compressing", before) as advance:
        for layer, experts in layers.items():
            if FRAMES_KEY not in (metadata := read_shard(paths[layer]).metadata):  # an earlier try has done some
                write_pack(paths[layer], source, blocks, experts, compress=True, metadata=metadata, advance=advance)
    after = sum(path.stat().st_size for path in paths.values())
    say(f"Compressed the experts from {format_size(before)} to {format_size(after)} ({after / before:.0%})")


def seal(folder: Path, label: Label, layout: bytes) -> Label:
    """Returns the label with its digest, which covers `layout` and the checksums."""
    blocks, path = Blocks(read_shards(folder, label)), folder / CHECKSUMS_FILE
    if not path.exists():
        write_durably(path, [compute_checksums(Copy(own_holding(blocks), blocks))])
    blocks.manifest.checksums = path.read_bytes()
    if label.compressed:
        _compress(folder, blocks)
    label = replace(label, digest=xxhash.xxh3_128_hexdigest(layout + blocks.manifest.checksums))
    write_label(folder / LABEL_FILE, label)
    return label
