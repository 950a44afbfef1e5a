"""`add --indexer`: copying the indexer's tensors out of the checkpoint that a GLM-5 model was made from.

They are a tiny part of it, spread over many shards, so only their own bytes are read or downloaded.
"""

import fnmatch
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.documents import parse_json
from colibrid.common.durable import sync_folder, write_durably
from colibrid.common.errors import ColibriError
from colibrid.common.hashing import checksum
from colibrid.common.home import make_private
from colibrid.common.hub_ids import hub_id
from colibrid.common.terminal import progress_bar
from colibrid.convert.checkpoint_files import Files, Folder, read_document, read_header, read_tensor
from colibrid.convert.storage import require_space
from colibrid.formats import colibri, indexer
from colibrid.formats.blocks import INDEXER_BLOCK_BYTES
from colibrid.formats.checkpoint import SHARD_INDEX, ShardIndex
from colibrid.formats.config_values import Config
from colibrid.formats.folders import snapshot_of
from colibrid.formats.manifest import FLOATS, HeaderChecksum, Manifest, Tensor, require_plain_names
from colibrid.formats.safetensors import Entry, encode_header
from colibrid.formats.scales import pair_scales
from colibrid.hub.files import PARALLEL_REQUESTS, HubFiles
from colibrid.ipc.protocol import PAGE_BYTES, SCALE_SUFFIXES, SCALES, TENSOR_SCALE

_INDEXER = ".self_attn.indexer."
_ROUTER = ".mlp.gate.weight"
_BF16_ERROR = 2**-7  # one of the two models may keep its routers in 16 bits


def _open(source: str) -> Files:
    if repository := hub_id(source):
        return HubFiles(repository)
    if not Path(source).is_dir():
        raise ColibriError(f"--indexer takes the original model's folder or hub repository, and {source} is neither")
    return Folder(snapshot_of(Path(source).resolve()))


def _shards_to_search(files: Files) -> list[str]:
    if SHARD_INDEX not in files.names or colibri.FIRST_SHARD in files.names:
        return sorted(name for name in fnmatch.filter(files.names, "[!.]*.safetensors") if "/" not in name)
    origin = Path(files.name, SHARD_INDEX)
    weight_map = parse_json(read_document(files, SHARD_INDEX), ShardIndex, origin).weight_map
    needed = require_plain_names(sorted({file for name, file in weight_map.items() if _INDEXER in name}), origin)
    absent = [file for file in needed if file not in files.names]
    if absent:
        raise ColibriError(f"{files.name} lacks {absent[0]}, which holds part of the indexer. Download or copy it")
    # Add one shard with a router, if there is one, to check that this is the same model.
    with_router = [file for name, file in weight_map.items() if name.endswith(_ROUTER) and file in files.names]
    return list(dict.fromkeys(needed + with_router[:1]))


def _floats(tensor: Tensor, data: bytes) -> NDArray[np.float32]:
    return ENCODINGS[tensor.encoding].decode(np.frombuffer(data, np.uint8), tensor.shape).astype("<f4")


def _require_same_model(manifest: Manifest, files: Files, tensors: dict[str, Tensor]) -> None:
    """A fine-tune's indexer has the same shapes. Routers are never quantised, so they tell the two apart."""
    for name, theirs in tensors.items():
        ours = manifest.dense.get(name)
        if name.endswith(_ROUTER) and ours and ours.encoding in FLOATS and theirs.encoding in FLOATS:
            own = _floats(ours, read_tensor(Folder(Path(manifest.folder)), ours))
            other = _floats(theirs, read_tensor(files, theirs))
            if own.shape != other.shape or not np.allclose(own, other, rtol=_BF16_ERROR, atol=1e-6):
                raise ColibriError(f"{manifest.path} was not made from {files.name}: their {name} differ")
            return


def _find_tensors(manifest: Manifest, files: Files) -> dict[str, Tensor]:
    folder = Path(files.name)
    config = parse_json(read_document(files, "config.json"), Config, folder / "config.json")
    if config.get("model_type") != colibri.FAMILY:
        raise ColibriError(f"{files.name} is not a GLM-5 model: its model_type is not {colibri.FAMILY}")
    names = _shards_to_search(files)
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as threads:
        shards = dict(zip(names, threads.map(lambda file: read_header(files, file), names), strict=True))
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.tensors.items()}
    if not any(_INDEXER in name for name in tensors):
        raise ColibriError(f"{files.name} has no indexer either. Name the checkpoint that the model's makers published")
    _require_same_model(manifest, files, tensors)
    if colibri.is_container(tensors):
        colibri.pair_scales(tensors, shards, config, folder)
    # The MTP head's own indexer is taken too, unless the model has that one already.
    wanted = {name: tensor for name, tensor in tensors.items() if _INDEXER in name}
    pair_scales(wanted, folder)
    for name, tensor in wanted.items():
        if tensor.encoding not in ENCODINGS and not name.endswith(SCALE_SUFFIXES):
            raise ColibriError(f"{name} in {folder / tensor.file} is {tensor.encoding.upper()}, which is not supported")
    return {
        name: tensor
        for name, tensor in wanted.items()
        if name.removesuffix(SCALES).removesuffix(TENSOR_SCALE) not in manifest.dense
    }


def _encode(source: str, tensors: dict[str, Tensor], contents: dict[str, bytes]) -> tuple[bytes, bytes]:
    """The file's header and its data."""
    entries = {}
    data = bytearray()
    # The widest numbers go first, so that every tensor is aligned for its type.
    for name in sorted(
        tensors, key=lambda name: (tensors[name].encoding != "f32", tensors[name].encoding not in FLOATS)
    ):
        entries[name] = Entry("U8", (len(contents[name]),), (len(data), len(data) + len(contents[name])))
        data += contents.pop(name)
    starts = range(0, len(data), INDEXER_BLOCK_BYTES)
    metadata = indexer.IndexerMetadata(
        indexer.FORMAT_VERSION,
        source,
        {name: (tensor.encoding, tensor.shape) for name, tensor in tensors.items()},
        [checksum(memoryview(data)[start : start + INDEXER_BLOCK_BYTES]) for start in starts],
    )
    header = encode_header(entries, {indexer.METADATA_KEY: msgspec.json.encode(metadata).decode()}, PAGE_BYTES)
    return header, bytes(data)


def take_indexer(manifest: Manifest, source: str, folder: Path) -> tuple[Path, bool]:
    """Returns the file that now holds it in `folder`, and whether that file is new."""
    if manifest.family != colibri.FAMILY:
        raise ColibriError(f"{manifest.path} is a {manifest.family} model, and only GLM-5 models have an indexer")
    if any(name.startswith(f"model.layers.0{_INDEXER}") for name in manifest.dense):
        raise ColibriError(f"{manifest.path} has its own indexer. Add it without --indexer")
    files = _open(source)
    tensors = _find_tensors(manifest, files)
    contents = {}
    nbytes = sum(tensor.nbytes for tensor in tensors.values())
    require_space(make_private(folder), nbytes, "the indexer", "set COLIBRI_HOME to another drive")
    with progress_bar("Copying the indexer", nbytes) as advance:
        for name, tensor in tensors.items():
            contents[name] = read_tensor(files, tensor)
            advance(tensor.nbytes)
    header, data = _encode(files.name, tensors, contents)
    path = folder / indexer.file_name(HeaderChecksum.of(header))
    is_new = not path.exists()
    write_durably(path, [header, data])
    sync_folder(folder)
    return path, is_new
