"""The last steps of a conversion: checksums, compression, and the metadata that makes the folder a model."""

from pathlib import Path

from msgspec.structs import replace

from colibrid.common.durable import write_durably
from colibrid.common.sizes import format_size
from colibrid.common.terminal import progress_bar, say
from colibrid.convert.packing import by_layer, write_pack
from colibrid.convert.scanning import read_all
from colibrid.convert.storage import write_metadata
from colibrid.formats.blocks import Blocks
from colibrid.formats.checksums import BlockChecksums
from colibrid.formats.converted import (
    CHECKSUMS_FILE,
    METADATA_FILE,
    ConvertedMetadata,
    digest_of,
    metadata_checksum,
    read_shards,
)
from colibrid.formats.file_checksums import checksums_of
from colibrid.formats.manifest import HeaderChecksum
from colibrid.formats.mirrors import own_contents
from colibrid.formats.packs import FRAMES_KEY, layer_file
from colibrid.formats.safetensors import read_shard
from colibrid.storage.copies import Copy


def _compress(folder: Path, blocks: Blocks) -> None:
    """Each layer's pack takes the place of its shard."""
    source = Copy(own_contents(blocks), blocks)
    layers = by_layer(blocks, list(range(blocks.dense)))
    paths = {layer: folder / layer_file(layer) for layer in layers}
    before = sum(layout.end for layout in blocks.expert_layouts)
    with progress_bar("Compressing", before) as advance:
        for layer, experts in layers.items():
            metadata = read_shard(paths[layer]).metadata
            if FRAMES_KEY not in metadata:  # an earlier try has done some
                write_pack(paths[layer], source, blocks, experts, compress=True, metadata=metadata, advance=advance)
    after = sum(path.stat().st_size for path in paths.values())
    say(f"Compressed the experts from {format_size(before)} to {format_size(after)} ({after / before:.0%})")


def finalise(folder: Path, metadata: ConvertedMetadata, documents: dict[str, str]) -> ConvertedMetadata:
    """Returns the metadata with its digest and checksums. `documents` are the texts that the folder was given."""
    blocks = Blocks(read_shards(folder, metadata))
    path = folder / CHECKSUMS_FILE
    if not path.exists():
        read_all(Copy(own_contents(blocks), blocks))
        write_durably(path, [bytes(blocks.checksums)])
    checksums = path.read_bytes()
    if metadata.compressed:
        blocks.checksums = BlockChecksums(checksums)
        _compress(folder, blocks)
    manifest = read_shards(folder, metadata)  # compression has changed the headers
    manifest.checksums = checksums
    manifest.headers[CHECKSUMS_FILE] = HeaderChecksum.of(checksums)
    digest = digest_of(manifest, metadata, documents["config.json"])
    metadata = replace(metadata, digest=digest, file_checksums=checksums_of(manifest, documents))
    metadata = replace(metadata, checksum=metadata_checksum(metadata))
    write_metadata(folder / METADATA_FILE, metadata)
    return metadata
