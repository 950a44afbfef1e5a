"""What the converted folder will hold, worked out from headers alone."""

from typing import NamedTuple

import msgspec

from colibri_kernels.encodings import ENCODINGS
from colibrid.convert.presets import FLOAT32, Preset, dense_encoding
from colibrid.formats.converted import METADATA_KEY, Packed, expert_tensor_name
from colibrid.formats.families import FAMILIES
from colibrid.formats.manifest import EXPERT_MATRICES, Manifest, Tensor
from colibrid.formats.packs import layer_file
from colibrid.formats.safetensors import Entry, encode_header
from colibrid.protocol import PAGE_BYTES
from colibrid.sizes import round_up


class Item(NamedTuple):
    name: str
    source: Tensor
    encoding: str
    padding: int = 0

    @property
    def nbytes(self) -> int:
        return ENCODINGS[self.encoding].nbytes(self.source.shape)


class ShardPlan(NamedTuple):
    file: str
    header: bytes
    items: list[Item]

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(item.nbytes + item.padding for item in self.items)


def _shard(file: str, items: list[Item]) -> ShardPlan:
    entries, packed, start = {}, {}, 0
    for item in items:
        end = start + item.nbytes + item.padding
        if item.encoding == FLOAT32:
            entries[item.name] = Entry("F32", item.source.shape, (start, end))
        else:
            rows, columns = item.source.shape
            entries[item.name] = Entry("U8", (end - start,), (start, end))
            packed[item.name] = Packed(item.encoding, (rows, columns), item.nbytes)
        start = end
    return ShardPlan(
        file, encode_header(entries, {METADATA_KEY: msgspec.json.encode(packed).decode()}, PAGE_BYTES), items
    )


def plan_shards(source: Manifest, preset: Preset) -> list[ShardPlan]:
    """One shard of dense weights, and one for each layer's experts, each expert a run of whole pages."""
    router_suffix = FAMILIES[source.family].router_suffix
    dense = [
        Item(name, tensor, dense_encoding(preset, name, tensor.shape, router_suffix))
        for name, tensor in source.dense.items()
    ]
    # Tiles are whole cache lines, so with the floats last every tile stays aligned.
    dense.sort(key=lambda item: (item.encoding == FLOAT32, -len(item.source.shape), item.name))
    layers: dict[int, list[Item]] = {}
    for expert in source.experts:
        *first, last = items = [
            Item(expert_tensor_name(expert.layer, expert.index, matrix), expert.matrices[matrix], preset.experts)
            for matrix in EXPERT_MATRICES
        ]
        nbytes = sum(item.nbytes for item in items)
        layers.setdefault(expert.layer, []).extend(
            [*first, last._replace(padding=round_up(nbytes, PAGE_BYTES) - nbytes)]
        )
    experts = [_shard(layer_file(layer), items) for layer, items in layers.items()]
    return [_shard("dense.safetensors", dense), *experts]
