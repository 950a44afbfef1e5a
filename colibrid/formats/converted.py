"""A folder that `pull` wrote. docs/formats.md describes it."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import xxhash

from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.documents import Versioned, parse_json, read_json, read_versioned
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import round_up
from colibrid.formats.blocks import Blocks
from colibrid.formats.expert_layout import expert_layout_of
from colibrid.formats.families import FAMILIES
from colibrid.formats.manifest import EXPERT_MATRICES, Expert, FileStamp, Manifest, Tensor, require_own_files
from colibrid.formats.mtp import has_head
from colibrid.formats.packs import FRAMES_KEY, expert_name, layer_file, read_frames
from colibrid.formats.safetensors import Entry, Shard, Size, encode_header, read_shard
from colibrid.formats.tables import take_tables
from colibrid.ipc.protocol import PAGE_BYTES, TENSOR_SCALE

METADATA_FILE = "colibrid.json"
CHECKSUMS_FILE = "checksums.xxh3"
FORMAT_VERSION = 2
METADATA_KEY = "colibrid.tensors"


class ConvertedMetadata(Versioned):
    quant: str
    source: str  # a hub id, or a checkpoint's path
    revision: str  # the hub's commit, or a digest of the checkpoint's files' sizes and times
    digest: str  # of the config, the shards' headers before any compression, and the checksums
    shards: list[str]
    documents: list[str]
    compressed: bool = False  # whether that was asked for
    # colibrid 0.1 wrote neither of these.
    file_checksums: dict[str, str] = msgspec.field(default_factory=dict)  # of documents, headers and CHECKSUMS_FILE
    checksum: str = ""  # of the rest of this metadata
    imatrix: str | msgspec.UnsetType = msgspec.UNSET  # a digest of the importance matrix, if there was one

    @property
    def files(self) -> list[str]:
        return [*self.shards, *self.documents, CHECKSUMS_FILE, METADATA_FILE]


class Quantised(msgspec.Struct, array_like=True):
    """What a flat U8 tensor holds. Bytes past `nbytes` are padding."""

    encoding: str
    shape: tuple[Size, Size]
    nbytes: Size


def expert_tensor_name(layer: int, index: int, matrix: str) -> str:
    return f"{expert_name(layer, index)}.{matrix}"


def _has_tensor_scale(encoding: str) -> bool:
    return encoding in ENCODINGS and ENCODINGS[encoding].tensor_scale_power != 0


def format_for(encodings: Iterable[str]) -> int:
    """Format 2 only adds tensor scales. A model with none stays one that an older colibrid reads."""
    return FORMAT_VERSION if any(map(_has_tensor_scale, encodings)) else 1


def _parts_of(name: str, matrix: Tensor) -> dict[str, Tensor]:
    """A tensor scale is stored as the last four bytes of its matrix."""
    if not _has_tensor_scale(matrix.encoding):
        return {name: matrix}
    codes = msgspec.structs.replace(matrix, nbytes=matrix.nbytes - 4)
    return {name: codes, name + TENSOR_SCALE: Tensor("f32", (1,), codes.file, codes.offset + codes.nbytes, 4)}


def read_metadata(folder: Path) -> ConvertedMetadata:
    metadata = read_versioned(folder / METADATA_FILE, ConvertedMetadata, FORMAT_VERSION)
    require_own_files(metadata.shards + metadata.documents, folder / METADATA_FILE)
    return metadata


def metadata_checksum(metadata: ConvertedMetadata) -> str:
    return xxhash.xxh3_64_hexdigest(msgspec.json.encode(msgspec.structs.replace(metadata, checksum="")))


def _header_before_compression(path: Path) -> bytes:
    """A pack keeps the list of its matrices, from which the header of the shard that it replaced follows."""
    shard = read_shard(path)
    if FRAMES_KEY not in shard.metadata:
        with path.open("rb") as file:
            return file.read(shard.header.nbytes)
    listed = shard.metadata.get(METADATA_KEY, "{}")
    entries = {}
    start = 0
    for name, quantised in parse_json(listed, dict[str, Quantised], path).items():
        end = start + quantised.nbytes
        if name.endswith(EXPERT_MATRICES[-1]):
            end = round_up(end, PAGE_BYTES)
        entries[name] = Entry("U8", (end - start,), (start, end))
        start = end
    return encode_header(entries, {METADATA_KEY: listed}, PAGE_BYTES)


def digest_of(manifest: Manifest, metadata: ConvertedMetadata, config: str) -> str:
    headers = xxhash.xxh3_128(b"".join(_header_before_compression(manifest.path / file) for file in metadata.shards))
    return xxhash.xxh3_128_hexdigest(config.encode() + headers.digest() + manifest.checksums)


def _read_tensors(path: Path) -> tuple[Shard, dict[str, Tensor], dict[str, bytes]]:
    shard = read_shard(path)
    tensors = dict(shard.tensors)
    frames = read_frames(shard, path)
    # In a pack, an expert is one tensor, and its matrices follow one another in what that unpacks to.
    ends: dict[str, int] = {}
    for name, quantised in parse_json(shard.metadata.get(METADATA_KEY, "{}"), dict[str, Quantised], path).items():
        holder = name if name in shard.tensors else name.rpartition(".")[0]
        start = ends.get(holder, 0)
        ends[holder] = start + quantised.nbytes
        if holder not in shard.tensors or (holder not in frames and ends[holder] > shard.tensors[holder].nbytes):
            raise ColibriError(f"{path} is damaged: it lacks the bytes of {name}. Remove the model and pull it again")
        tensors.pop(holder, None)
        tensors[name] = Tensor(
            quantised.encoding, quantised.shape, path.name, shard.tensors[holder].offset + start, quantised.nbytes
        )
    return shard, tensors, frames


def read_shards(folder: Path, metadata: ConvertedMetadata) -> Manifest:
    """All of the manifest but its checksums."""
    layout = expert_layout_of(read_json(folder / "config.json", dict[str, object]), folder / "config.json")
    stamps = {"config.json": FileStamp.of((folder / "config.json").stat())}
    tensors: dict[str, Tensor] = {}
    frames: dict[str, bytes] = {}
    headers = {}
    for file in metadata.shards:
        if not (folder / file).is_file():
            raise ColibriError(f"{folder / file} is missing. Copy it again, or remove the model and pull it again")
        shard, found, framed = _read_tensors(folder / file)
        stamps[file] = shard.stamp
        headers[file] = shard.header
        tensors |= found
        frames |= framed

    def take(layer: int, index: int) -> Expert:
        names = {matrix: expert_tensor_name(layer, index, matrix) for matrix in EXPERT_MATRICES}
        if not all(name in tensors for name in names.values()):
            raise ColibriError(
                f"no shard in {folder} holds expert {index} of layer {layer}. Remove the model and pull it again"
            )
        matrices: dict[str, Tensor] = {}
        for matrix, name in names.items():
            matrices |= _parts_of(matrix, tensors.pop(name))
        return Expert(layer, index, matrices, frames.get(expert_name(layer, index), b""))

    tables = take_tables(tensors, FAMILIES[layout.family], folder)
    layers = [*layout.layers, layout.depth] if layer_file(layout.depth) in metadata.shards else layout.layers
    experts = [take(layer, index) for layer in layers for index in layout.experts]
    manifest = Manifest(
        str(folder), metadata.digest, layout.family, metadata.quant, layout.top_k, stamps, tensors, experts
    )
    manifest.mtp_layer = layout.depth if has_head(tensors, layout.depth) else None
    manifest.tables = tables
    manifest.state = layout.state
    manifest.headers = headers
    return manifest


def read_converted(folder: Path) -> Manifest:
    manifest = read_shards(folder, read_metadata(folder))
    path = folder / CHECKSUMS_FILE
    if not path.is_file():
        raise ColibriError(f"{path} is missing. Copy it again, or remove the model and pull it again")
    manifest.stamps |= {name: FileStamp.of((folder / name).stat()) for name in (METADATA_FILE, CHECKSUMS_FILE)}
    size = manifest.stamps[CHECKSUMS_FILE].size
    expected = Blocks(manifest).checksum_bytes
    if size != expected:
        raise ColibriError(
            f"{path} is damaged: it has {size} bytes, not {expected}. Copy it again, or remove and pull the model"
        )
    manifest.checksums = path.read_bytes()
    return manifest
