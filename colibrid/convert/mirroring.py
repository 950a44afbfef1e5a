"""`mirror`: a second copy of a model, or of its hottest experts, for another drive."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from colibrid.common.durable import durable_file
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import MIB, format_flag, format_size
from colibrid.common.terminal import progress_bar
from colibrid.convert.packing import by_layer, write_pack
from colibrid.convert.scanning import find_faults
from colibrid.convert.storage import locked, names_in, require_space, write_metadata
from colibrid.formats import mirrors
from colibrid.formats.blocks import Blocks
from colibrid.formats.checkpoint import SHARD_INDEX
from colibrid.formats.manifest import DOCUMENTS
from colibrid.formats.packs import layer_file
from colibrid.ipc.protocol import PAGE_BYTES
from colibrid.storage.copies import Copy

_OTHER_WAY = "copy only the hottest experts with --budget"
_STEP_BYTES = 16 * MIB


def _hottest(blocks: Blocks, heat: list[float], budget_bytes: int | None) -> list[int]:
    """Among equals, layers take turns, so that even with no history every layer reads from both drives."""
    order = np.lexsort(np.array([[expert.index for expert in blocks.manifest.experts], [-rate for rate in heat]]))
    if budget_bytes is None:
        return list(order.tolist())
    # Each expert's cost includes ample room for headers and metadata, so that the folder never passes the budget.
    costs = np.array([blocks.layouts[each].end + 256 + 8 * blocks.count_in(each) for each in order.tolist()]).cumsum()
    costs += (len(blocks.manifest.layers) + 1) * PAGE_BYTES
    if costs[0] > budget_bytes:
        least = format_flag(int(costs[0]))
        raise ColibriError(f"a budget of {format_size(budget_bytes)} holds no expert. The minimum is --budget {least}")
    return list(order[costs <= budget_bytes].tolist())


def _claim(target: Path, blocks: Blocks) -> list[str]:
    """The files of this model's earlier mirror there. Any other folder must be empty."""
    if (target / mirrors.METADATA_FILE).exists():
        metadata = mirrors.read_metadata(target)
        if not mirrors.is_mirror_of(metadata, blocks):
            raise ColibriError(f"{target} holds a mirror of other weights. Delete it, or choose another folder")
        return metadata.files
    if names_in(target):
        raise ColibriError(
            f"{target} is not empty. Choose a new folder, or use `colibrid add --mirror` if it holds a copy already"
        )
    return []


def _copy_file(source: Path, target: Path, advance: Callable[[int], None]) -> None:
    target.parent.mkdir(exist_ok=True)
    with source.open("rb") as original, durable_file(target) as copy:
        while count := os.sendfile(copy.fileno(), original.fileno(), None, _STEP_BYTES):
            advance(count)


def make_mirror(blocks: Blocks, heat: list[float], target: Path, budget_bytes: int | None, compress: bool) -> int:
    """Returns how many experts it holds."""
    manifest = blocks.manifest
    folder = Path(blocks.manifest.folder)
    if target == folder or target.is_relative_to(manifest.path):
        raise ColibriError(f"{target} is in the model's own folder. A mirror belongs on another drive")
    if not manifest.experts and (compress or budget_bytes is not None):
        raise ColibriError("--budget and --compress copy only experts, and this model has no experts. Leave them out")
    experts = _hottest(blocks, heat, budget_bytes)
    layers = by_layer(blocks, experts)
    is_packed = compress or budget_bytes is not None or any(expert.frames for expert in manifest.experts)
    if is_packed:
        files = [layer_file(layer) for layer in layers]
        nbytes = sum(blocks.layouts[each].end for each in experts)
    else:
        beside = [] if manifest.first_file else [*DOCUMENTS, SHARD_INDEX]
        own = [name for name in manifest.stamps if name != manifest.indexer]
        files = [name for name in dict.fromkeys([*beside, *own]) if (folder / name).exists()]
        nbytes = sum((folder / name).stat().st_size for name in files)
    metadata = mirrors.MirrorMetadata(
        mirrors.FORMAT_VERSION, mirrors.fingerprint(bytes(blocks.checksums)), files, is_packed
    )
    target.mkdir(parents=True, exist_ok=True)
    with locked(target, "mirror"):
        earlier = [target / name for name in _claim(target, blocks) if (target / name).exists()]
        require_space(target, nbytes - sum(path.stat().st_size for path in earlier), "the mirror", _OTHER_WAY)
        source = Copy(mirrors.own_contents(blocks), blocks)
        # The earlier mirror may be the only good copy. Packs are checked as they are written, but plain copies are not.
        if (earlier or not is_packed) and (faults := find_faults(source)):
            raise ColibriError(f"{faults[0]}. Mend the model's own files first; {target} is left as it was")
        for path in earlier:
            path.unlink()
        # The metadata is written first, so that after a failure the folder is known to be ours.
        write_metadata(target / mirrors.METADATA_FILE, metadata)
        with progress_bar("Copying", nbytes) as advance:
            if is_packed:
                for layer, members in layers.items():
                    path = target / layer_file(layer)
                    write_pack(path, source, blocks, members, compress=compress, metadata={}, advance=advance)
            else:
                for name in files:
                    _copy_file(folder / name, target / name, advance)
    return len(experts)
