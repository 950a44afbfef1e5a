"""The indexer of a GLM-5 model whose own files lack it, kept in a file of ours. docs/formats.md describes it."""

from pathlib import Path

import msgspec

from colibrid.common.documents import Versioned, parse_json, require_format
from colibrid.common.errors import ColibriError
from colibrid.formats.manifest import HeaderChecksum, Manifest, Tensor
from colibrid.formats.safetensors import Size, read_shard

METADATA_KEY = "colibrid.indexer"
FORMAT_VERSION = 1


class IndexerMetadata(Versioned):
    source: str
    tensors: dict[str, tuple[str, tuple[Size, ...]]]  # the encoding and the shape of each flat U8 tensor
    checksums: list[int]  # of each block of the data


def file_name(header: HeaderChecksum) -> str:
    """The name is the header's checksum, and the header holds the data's checksums."""
    return f"{header.value:016x}.safetensors"


def with_indexer(manifest: Manifest, path: Path) -> Manifest:
    try:
        shard = read_shard(path)
        is_intact = path.name == file_name(shard.header)
    except ColibriError:
        is_intact = False
    if not is_intact:
        raise ColibriError(
            f"{path}, the indexer of {manifest.path}, is missing or damaged. "
            f"`colibrid add {manifest.path} --indexer SOURCE` takes it again"
        )
    text = shard.metadata.get(METADATA_KEY, "{}")
    require_format(parse_json(text, Versioned, path).format, FORMAT_VERSION, path)
    metadata = parse_json(text, IndexerMetadata, path)
    file = str(path)
    tensors = {
        name: Tensor(encoding, shape, file, shard.tensors[name].offset, shard.tensors[name].nbytes)
        for name, (encoding, shape) in metadata.tensors.items()
    }
    return msgspec.structs.replace(
        manifest,
        identity=f"{manifest.identity}+{path.stem}",
        stamps=manifest.stamps | {file: shard.stamp},
        headers=manifest.headers | {file: shard.header},
        dense=manifest.dense | tensors,
        indexer=file,
        indexer_checksums=metadata.checksums,
    )
