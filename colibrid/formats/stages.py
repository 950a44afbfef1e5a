"""A pipeline stage: neighbouring layers of a model, which one machine of a cluster runs.

The embeddings, the head and any MTP layer count as one more layer, after the last. They stay with the caller.
"""

import bisect
import re

from msgspec.structs import replace

from colibrid.common.errors import ColibriError
from colibrid.formats.blocks import Blocks, ChecksumBlock, DenseLayout
from colibrid.formats.checksums import BlockChecksums
from colibrid.formats.families import FAMILIES
from colibrid.formats.families.common.state import LayerState
from colibrid.formats.manifest import Manifest, Tensor
from colibrid.formats.runs import lay_out
from colibrid.formats.state_layout import StateLayout
from colibrid.ipc.protocol import Placed

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_ENDS = ("model.embed_tokens.", "lm_head.")  # Any other tensor outside the layers is small, and every stage has it.


def _layer_in(name: str) -> int | None:
    found = _LAYER.match(name)
    return int(found[1]) if found else None


def depth_of(manifest: Manifest) -> int:
    """The number of its layers, and so the number that stands for its embeddings and head."""
    layers = {_layer_in(name) for name in manifest.dense}
    return 1 + max(layer for layer in layers if layer is not None and layer != manifest.mtp_layer)


def stage_starts(manifest: Manifest) -> list[int]:
    """The layers that a stage may start with. A loop stays on one machine, which its tokens would have to revisit."""
    passes = manifest.state.passes_of
    return [layer for layer in range(depth_of(manifest)) if not layer or 1 in (passes(layer - 1), passes(layer))]


def stage_identity(identity: str, layers: range) -> str:
    return f"{identity}/{layers.start}-{layers.stop}"


def whole_identity(identity: str) -> str:
    """That of the model, from a stage's or its own."""
    return identity.partition("/")[0]


def _state_of(state: StateLayout, layers: range, depth: int) -> StateLayout:
    if state.layers:
        own = tuple(each if layer in layers else LayerState() for layer, each in enumerate(state.layers))
        return replace(state, layers=own, recurrent_bytes=4 * sum(each.recurrent for each in own))
    return replace(state, recurrent_bytes=state.recurrent_bytes * len(layers) // depth)


def select(manifest: Manifest, layers: range) -> Manifest:
    """The manifest of these layers alone."""
    depth = depth_of(manifest)
    edges = [*stage_starts(manifest), depth]
    if layers != range(depth, depth + 1) and not (layers and layers.start in edges and layers.stop in edges):
        raise ColibriError(f"a stage of this model can't run from layer {layers.start} up to {layers.stop}")

    def is_needed(name: str) -> bool:
        layer = depth if name.startswith(_ENDS) else _layer_in(name)
        return layer is None or layer in layers

    dense = {name: tensor for name, tensor in manifest.dense.items() if is_needed(name)}
    reads_tables = any(FAMILIES[manifest.family].table_reader in name for name in dense)
    return replace(
        manifest,
        identity=stage_identity(manifest.identity, layers),
        dense=dense,
        experts=[expert for expert in manifest.experts if expert.layer in layers],
        tables={name: parts for name, parts in manifest.tables.items() if reads_tables and is_needed(name)},
        mtp_layer=manifest.mtp_layer if depth in layers else None,
        state=_state_of(manifest.state, layers, depth),
        indexer_checksums=[],
    )


def _holding(blocks: list[ChecksumBlock], tensors: list[Placed]) -> list[ChecksumBlock]:
    """Those of an item's blocks that hold any byte of these tensors."""
    starts = [block.target for block in blocks]
    positions = set[int]()
    for tensor in tensors:
        first = bisect.bisect_right(starts, tensor.offset) - 1
        positions.update(range(first, bisect.bisect_left(starts, tensor.offset + tensor.nbytes)))
    return [blocks[position] for position in sorted(positions)]


class StageBlocks(Blocks):
    """A stage's items are cut exactly where the whole model's are, so they have the same checksums."""

    def __init__(self, whole: Blocks, layers: range) -> None:
        self.whole = whole
        self.layers = layers
        manifest = select(whole.manifest, layers)
        all_dense = whole.dense_blocks()
        dense = _holding(all_dense, [whole.layouts[whole.dense].placed[name] for name in manifest.dense])
        around = {f"block {x.number}": Tensor("", (), x.file, x.offset, x.nbytes) for x in dense}
        layout = lay_out(manifest.dense | around)
        layout = layout._replace(placed={name: layout.placed[name] for name in manifest.dense})
        super().__init__(manifest, dense_layout=DenseLayout(layout, whole.dense_block_bytes))
        # Each item's number in the whole model.
        experts = [item for item, expert in enumerate(whole.manifest.experts) if expert.layer in layers]
        self.whole_items = [*experts, whole.dense]
        for name in manifest.tables:
            first_item, first_rows, _ = whole.tables[name]
            self.whole_items += range(first_item, first_item + len(first_rows) - 1)
        values = []
        for item in self.whole_items:
            of_item = whole.checksums_from(whole.first_number(item), whole.count_in(item))
            values += [of_item[x.number - all_dense[0].number] for x in dense] if item == whole.dense else of_item
        self.checksums = BlockChecksums(b"".join(value.to_bytes(8, "little") for value in values))

    @property
    def first_expert(self) -> int:
        return self.whole_items[0]

    def use_checksums(self, checksums: BlockChecksums) -> None:
        """It has had all of its own from the start."""

    def at_new_files(self, manifest: Manifest) -> Blocks:
        return StageBlocks(self.whole.at_new_files(manifest), self.layers)


def whole_of(blocks: Blocks) -> Blocks:
    return blocks.whole if isinstance(blocks, StageBlocks) else blocks
