"""`inspect`: a model's encodings, sizes and heat, layer by layer."""

import itertools
from collections import Counter
from pathlib import Path

import click
from msgspec import Struct

from colibrid.cli.copies import open_model
from colibrid.common.sizes import format_size
from colibrid.common.terminal import json_option, print_json, socket_option
from colibrid.formats.manifest import Manifest
from colibrid.ipc import protocol
from colibrid.ipc.completion import complete_model
from colibrid.ipc.launch import connect_or_start

HEAT_CELLS, HOTTEST_SHOWN = 16, 3


class Layer(Struct):
    layer: int
    experts: protocol.ExpertCounts
    encodings: list[str]
    size_bytes: int
    stored_bytes: int  # fewer, if it is compressed
    heat: list[float]  # for each expert, the share of tokens that choose it


class Inspection(Struct):
    model: str
    path: str
    family: str
    quant: str
    experts_per_token: int
    has_checksums: bool
    mirrors: list[str]
    dense_bytes_by_encoding: dict[str, int]
    heat_tokens: int
    layers: list[Layer]


def _layers(manifest: Manifest, details: protocol.Details) -> list[Layer]:
    layers = []
    places = (set(details.in_vram), set(details.in_ram), set(details.pinned))
    for layer, members in itertools.groupby(enumerate(manifest.experts), lambda pair: pair[1].layer):
        numbers, experts = zip(*members, strict=True)
        sizes = [sum(matrix.nbytes for matrix in expert.matrices.values()) for expert in experts]
        stored = [sum(memoryview(each.frames).cast("I")) or size for each, size in zip(experts, sizes, strict=True)]
        encodings = sorted({x.matrices[name].encoding for x in experts for name in protocol.matrix_names(x.matrices)})
        counts = protocol.ExpertCounts(len(numbers), *(len(place.intersection(numbers)) for place in places))
        heat = [round(details.heat[number], 5) for number in numbers]
        layers.append(Layer(layer, counts, encodings, sum(sizes), sum(stored), heat))
    return layers


def _show(found: Inspection) -> None:
    from rich.text import Text

    from colibrid.cli.drawing import console, sparks, table

    facts = table("", "")
    dense = ", ".join(
        f"{format_size(nbytes)} of {encoding}" for encoding, nbytes in found.dense_bytes_by_encoding.items()
    )
    experts = f"{found.experts_per_token} experts a token in each layer" if found.layers else "no experts"
    for title, text in [
        ("Model", f"{found.model}: {found.family}, {found.quant}, {experts}"),
        ("Path", found.path),
        *(("Mirror", mirror) for mirror in found.mirrors),
        ("Dense", dense),
        ("Checksums", "recorded" if found.has_checksums else "of the blocks read so far: `colibrid verify` reads all"),
    ]:
        facts.add_row(Text(title, "bold"), Text(text))
    if not found.layers:
        console().print(facts)
        return
    heat = f"from about {found.heat_tokens} tokens" if found.heat_tokens else "none yet: it is learned from use"
    facts.add_row(Text("Heat", "bold"), Text(heat))
    layers = table("LAYER", "ENCODING", "SIZE", "IN MEMORY", "PINNED", "HEAT", "HOTTEST")
    top = max(max(layer.heat) for layer in found.layers)
    for layer in found.layers:
        size = format_size(layer.size_bytes)
        if layer.stored_bytes < layer.size_bytes:
            size += f", zstd {layer.stored_bytes / layer.size_bytes:.0%}"
        counts = layer.experts
        ranked = sorted(range(counts.total), key=lambda expert: -layer.heat[expert])
        curve = sparks([layer.heat[expert] for expert in ranked[:: -(-counts.total // HEAT_CELLS)]], top)
        hottest = " ".join(str(expert) for expert in ranked[:HOTTEST_SHOWN] if layer.heat[expert])
        places = (f"{counts.vram + counts.ram}/{counts.total}", str(counts.pinned))
        layers.add_row(str(layer.layer), Text(", ".join(layer.encodings)), size, *places, curve, hottest)
    console().print(facts, "", layers)


@click.command(short_help="Show a model's encodings, sizes and heat.")
@click.argument("model", shell_complete=complete_model)
@json_option
@socket_option
def inspect(model: str, as_json: bool, socket: Path | None) -> None:
    """Show each layer's encodings, size and heat. HEAT draws its experts from hottest to coldest."""
    with connect_or_start(socket) as connection:
        details, blocks = open_model(connection, model)
    info = details.info
    manifest = blocks.manifest
    dense = Counter[str]()
    for tensor in manifest.dense.values():
        dense[tensor.encoding] += tensor.nbytes
    found = Inspection(
        model=info.name,
        path=info.path,
        family=info.family,
        quant=info.quant,
        experts_per_token=manifest.top_k,
        has_checksums=blocks.checksums.is_complete,
        mirrors=info.mirrors,
        dense_bytes_by_encoding=dict(dense.most_common()),
        heat_tokens=round(details.heat_tokens),
        layers=_layers(manifest, details),
    )
    if as_json:
        print_json(found)
    else:
        _show(found)
