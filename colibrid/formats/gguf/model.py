"""A GGUF model's manifest and documents."""

from pathlib import Path

import msgspec
import xxhash

from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import Config
from colibrid.formats.expert_layout import ExpertLayout, expert_layout_of
from colibrid.formats.experts import MissingExpertError, scale_of_expert, split_stack
from colibrid.formats.families import FAMILIES
from colibrid.formats.families.common.family import Architecture
from colibrid.formats.gguf.config import config_of, family_of
from colibrid.formats.gguf.fused import unfused
from colibrid.formats.gguf.header import Header
from colibrid.formats.gguf.ollama import as_llama_cpp
from colibrid.formats.gguf.pooling import pooling_documents, refuse_reranker
from colibrid.formats.gguf.tensor_scales import take_tensor_scales
from colibrid.formats.gguf.vocabulary import vocabulary_documents
from colibrid.formats.gguf_keys import Keys
from colibrid.formats.manifest import EXPERT_MATRICES, Expert, Manifest, Tensor, lasting
from colibrid.formats.mtp import add_mtp, take_extra_layers
from colibrid.formats.tables import take_tables
from colibrid.ipc.protocol import INTEGERS, TENSOR_SCALE

# The mixtures that llama.cpp's quantiser names. Otherwise a model is known by its commonest encoding.
_MIXTURES = {
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    22: "IQ3_XS",
    23: "IQ3_XXS",
    26: "IQ3_S",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
}


def _check_set(headers: list[Header]) -> None:
    for number, header in enumerate(headers):
        keys = Keys(header.metadata, "split.", header.path)
        place = keys.get("no", int, 0)
        count = keys.get("count", int, 0) or 1
        if (place, count) != (number, len(headers)):
            raise ColibriError(
                f"{header.path} is part {place + 1} of {count}, so its name must end in -{place + 1:05}-of-{count:05}"
                ".gguf, and the other parts must lie beside it"
            )
    found = len({name for header in headers for name in header.entries})
    listed = sum(len(header.entries) for header in headers)
    if not found == listed == Keys(headers[0].metadata, "split.", headers[0].path).get("tensors.count", int, listed):
        raise ColibriError(f"{headers[0].path} and its other parts are not of one set. Download or copy them again")


def _in_usual_form(headers: list[Header]) -> list[Header]:
    """As llama.cpp's converter writes a text model by default."""
    headers = [as_llama_cpp(header) for header in headers]
    _, architecture = family_of(headers[0].metadata, headers[0].path)  # before any unknown encoding is reported
    return unfused(headers, architecture.has_gated_attention) if "attn_v.weight" in architecture.layer else headers


def _config(headers: list[Header]) -> Config:
    shapes = {name: entry.shape for header in headers for name, entry in header.entries.items()}
    return config_of(headers[0].metadata, shapes, headers[0].path)


def _with_all_axes(tensor: Tensor, name: str, architecture: Architecture) -> Tensor:
    for ending, (axis, count) in architecture.dropped_axes.items():
        if name.endswith(ending) and len(tensor.shape) == count - 1:
            return msgspec.structs.replace(tensor, shape=(*tensor.shape[:axis], 1, *tensor.shape[axis:]))
        if name.endswith(ending) and tensor.shape[:-count] == (1,):
            return msgspec.structs.replace(tensor, shape=tensor.shape[1:])
    return tensor


def _our_tensors(headers: list[Header]) -> dict[str, Tensor]:
    family, architecture = family_of(headers[0].metadata, headers[0].path)
    path = headers[0].path
    stored = {name: tensor for header in headers for name, tensor in header.tensors().items()}
    tensors = take_tensor_scales(stored, architecture, path)
    for theirs, tensor in stored.items():
        ours = architecture.our_name(theirs)
        if not ours:
            raise ColibriError(
                f"{path.with_name(tensor.file)} has the tensor {theirs:.100}, which is not supported for "
                f"{architecture.name}"
            )
        if tensor.encoding in INTEGERS and not ours.endswith(FAMILIES[family].integer_tensors):
            raise ColibriError(f"{theirs} in {path.with_name(tensor.file)} is encoded as I32, which is not supported")
        is_by_head = ours.endswith(("k_b_proj.weight", "v_b_proj.weight")) and len(tensor.shape) == 3
        tensors[ours] = split_stack(tensor, 1)[0] if is_by_head else _with_all_axes(tensor, theirs, architecture)
    return tensors


def _take_experts(tensors: dict[str, Tensor], layout: ExpertLayout, layer: int, path: Path) -> list[Expert]:
    """An expert's matrices are ranges of its layer's stacks, or in an older file tensors of their own."""

    def single(kind: str, index: int) -> Tensor:
        name = f"blk.{layer}.ffn_{kind}.{index}.weight"
        matrix = tensors.pop(f"model.layers.{layer}.experts.{kind}.{index}", None)
        if not matrix:
            raise MissingExpertError(f"{path} has no {name}. Download or copy the model again")
        if len(matrix.shape) != 2:
            raise ColibriError(f"{name} in {path} has the shape {matrix.shape}; it should be a matrix")
        return matrix

    def unstack(kind: str, each: int = 1) -> list[Tensor]:
        if any(f"model.layers.{layer}.experts.{kind}.{index}" in tensors for index in layout.experts):
            return [single(kind, index) for index in layout.experts]
        name = f"blk.{layer}.ffn_{kind}_exps.weight"
        count = len(layout.experts)
        stack = tensors.pop(f"model.layers.{layer}.experts.{kind}", None)
        if not stack:
            raise MissingExpertError(f"{path} has no {name}. Download or copy the model again")
        if len(stack.shape) != 3 or stack.shape[0] != count or stack.shape[1] % each:
            raise ColibriError(f"{name} in {path} has the shape {stack.shape}, and the model has {count} experts")
        return split_stack(stack, count * each)

    both = unstack("gate_up", 2) if f"model.layers.{layer}.experts.gate_up" in tensors else None
    stacks = (both[::2], both[1::2], unstack("down")) if both else map(unstack, EXPERT_MATRICES)
    matrices = (dict(zip(EXPERT_MATRICES, three, strict=True)) for three in zip(*stacks, strict=True))
    experts = [Expert(layer, index, each) for index, each in enumerate(matrices)]
    for kind, sharers in {"gate": ["gate"], "up": ["up"], "gate_up": ["gate", "up"], "down": ["down"]}.items():
        if scales := tensors.pop(f"model.layers.{layer}.experts.{kind}{TENSOR_SCALE}", None):
            for expert in experts:
                expert.matrices |= {name + TENSOR_SCALE: scale_of_expert(scales, expert.index) for name in sharers}
    if any(name.startswith(f"model.layers.{layer}.experts.") for name in tensors):
        raise ColibriError(f"{path} has more experts' tensors in blk.{layer} than its {len(experts)} experts need")
    return experts


def _quant(header: Header, encoding: str) -> str:
    if not encoding.startswith("gguf-"):
        return encoding
    mixture = Keys(header.metadata, "general.", header.path).get("file_type", int, -1)
    return _MIXTURES.get(mixture, encoding.split("-")[1].upper())


def _identity(config: Config, headers: list[Header]) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode((config, [lasting(x.stamp, x.path) for x in headers])))


def _require_more_than_a_head(tensors: dict[str, Tensor], mtp: dict[str, Tensor], path: Path) -> None:
    if mtp and not any(name.startswith("model.layers.") for name in tensors):
        raise ColibriError(f"{path} holds only an MTP head. Keep it beside its model as mtp-*.gguf, and give the model")


def assemble(headers: list[Header]) -> Manifest:
    """Build a manifest from headers alone. The files needn't be there yet."""
    _check_set(headers)
    headers = _in_usual_form(headers)
    path = headers[0].path
    refuse_reranker(headers[0].metadata, [name for header in headers for name in header.entries], path)
    tensors = _our_tensors(headers)
    config = _config(headers)
    layout = expert_layout_of(config, path)
    mtp = take_extra_layers(tensors, layout)
    _require_more_than_a_head(tensors, mtp, path)
    tables = take_tables(tensors, FAMILIES[layout.family], path)
    experts = [expert for layer in layout.layers for expert in _take_experts(tensors, layout, layer, path)]
    manifest = Manifest(
        folder=str(path.parent),
        identity=_identity(config, headers),
        family=layout.family,
        quant="",
        top_k=layout.top_k,
        stamps={each.path.name: each.stamp for each in headers},
        dense=tensors,
        experts=experts,
        first_file=path.name,
        headers={each.path.name: each.checksum for each in headers},
        state=layout.state,
        tables=tables,
    )
    manifest.quant = _quant(headers[0], manifest.main_encoding)
    if mtp:
        add_mtp(manifest, mtp, layout, _take_experts)
    return manifest


def _shapes_of_likest_layer(manifest: Manifest, mtp: dict[str, Tensor], depth: int) -> dict[str, tuple[int, ...]]:
    """Of the layer that has most tensors in common with the MTP layer, by the MTP layer's names."""
    layers: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, tensor in manifest.dense.items():
        if name.startswith("model.layers."):
            *_, number, ending = name.split(".", 3)
            layers.setdefault(number, {})[f"model.layers.{depth}.{ending}"] = tensor.shape
    return max(reversed(layers.values()), key=lambda shapes: len(shapes.keys() & mtp.keys()), default={})


def _require_like_a_layer(manifest: Manifest, mtp: dict[str, Tensor], experts: list[Expert], depth: int) -> None:
    """An MTP layer is one more of the model's layers, with a few tensors of its own."""
    own = f"model.layers.{depth}."
    dim = manifest.dense["model.embed_tokens.weight"].shape[-1]
    shapes = _shapes_of_likest_layer(manifest, mtp, depth)
    # It also ends as the model does: with a norm, or with a mixer of residual streams.
    mixer = {name: x.shape for name, x in manifest.dense.items() if name.startswith("model.hyper_connection_mixer.")}
    ending = {name.removeprefix("model."): x for name, x in mixer.items()} or {"shared_head.norm.weight": (dim,)}
    shapes |= {own + name: shape for name, shape in ending.items()}
    shapes[f"{own}enorm.weight"] = (dim,)
    shapes[f"{own}hnorm.weight"] = ending.get("hyper_connection_mixer.hc_norm.weight", (dim,))
    shapes[f"{own}eh_proj.weight"] = (dim, 2 * dim)
    optional = (".indexer.", TENSOR_SCALE, *FAMILIES[manifest.family].not_in_mtp)
    for name, shape in shapes.items():
        if name in mtp and mtp[name].shape != shape:
            raise ColibriError(f"its {name} has the shape {mtp[name].shape}, and the model's has {shape}")
        if name not in mtp and not any(part in name for part in optional):
            raise ColibriError(f"it lacks {name}")
    for name in EXPERT_MATRICES if experts else ():
        theirs, ours = (each.matrices[name].shape for each in (experts[0], manifest.experts[-1]))
        if theirs != ours:
            raise ColibriError(f"its experts' {name} has the shape {theirs}, and the model's has {ours}")


def with_head(manifest: Manifest, headers: list[Header], head: list[Header]) -> Manifest:
    """The manifest of `headers`, with the MTP layer of other files. Their copies of the embeddings are left out."""
    _check_set(head)
    head = _in_usual_form(head)
    config = _config(_in_usual_form(headers))
    layout = expert_layout_of(config, manifest.path)
    tensors = _our_tensors(head)
    mtp = take_extra_layers(tensors, layout)
    # DeepSeek V4's head has its own final mixer of streams, under the name that the model's has.
    for name in [name for name in tensors if name.startswith("model.hc_head.")]:
        mtp[name.replace("model.", f"model.layers.{layout.depth}.", 1)] = tensors[name]
    if f"model.layers.{layout.depth}.eh_proj.weight" not in mtp:
        raise ColibriError(f"it has no blk.{layout.depth}.nextn.eh_proj.weight, to follow the model's last layer")
    experts = _take_experts(mtp, layout, layout.depth, head[0].path) if layout.experts else []
    _require_like_a_layer(manifest, mtp, experts, layout.depth)
    return msgspec.structs.replace(
        manifest,
        identity=_identity(config, [*headers, *head]),  # A head has KV state too, so the model's alone won't do.
        stamps=manifest.stamps | {each.path.name: each.stamp for each in head},
        headers=manifest.headers | {each.path.name: each.checksum for each in head},
        dense=manifest.dense | mtp,
        experts=manifest.experts + experts,
        mtp_layer=layout.depth,
        warnings=[],  # about other heads
    )


def documents_of(headers: list[Header]) -> dict[str, str]:
    headers = _in_usual_form(headers)
    config = msgspec.json.encode(_config(headers)).decode()
    metadata, path = headers[0].metadata, headers[0].path
    pooling = pooling_documents(metadata, path)
    return {"config.json": config, **vocabulary_documents(metadata, path, may_add_end=bool(pooling)), **pooling}
