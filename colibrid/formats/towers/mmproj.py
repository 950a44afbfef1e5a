"""A tower in a GGUF of its own, as llama.cpp writes it, and which model it belongs to."""

import re
from collections.abc import Iterable
from pathlib import Path

from colibrid.formats.gguf.files import SUFFIX, models_among
from colibrid.formats.gguf.header import Header
from colibrid.formats.gguf.mtp_files import letters_of
from colibrid.formats.gguf.quant_names import quant_name_of
from colibrid.formats.gguf_keys import Keys
from colibrid.formats.manifest import Tensor
from colibrid.formats.towers.manifest import NoTowerError, TensorNames, checked_config, renamed
from colibrid.ipc.protocol import TowerConfig, TowerKind

MAX_TRIED = 16

_PROJECTORS: dict[TowerKind, str] = {"qwen3_5": "qwen3vl_merger", "gemma4": "gemma4v"}
_AUDIO = ("a.", "mm.a.")
_LAYER = {
    "ln1": "input_layernorm",
    "attn_out": "self_attn.o_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_OUTER = {"v.patch_embd": "patches.projection", "v.position_embd": "positions"}
_NAMES: dict[TowerKind, TensorNames] = {
    "qwen3_5": TensorNames(
        "v.blk.",
        _LAYER | {"attn_qkv": "self_attn.qkv_proj", "ln2": "post_attention_layernorm"},
        {
            **_OUTER,
            "v.patch_embd.weight.1": "patches.second_frame",
            "v.post_ln": "merger.norm",
            "mm.0": "merger.up_proj",
            "mm.2": "merger.down_proj",
        },
    ),
    "gemma4": TensorNames(
        "v.blk.",
        {
            **_LAYER,
            **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
            **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
            "attn_post_norm": "post_attention_layernorm",
            "ln2": "pre_feedforward_layernorm",
            "ffn_gate": "mlp.gate_proj",
            "ffn_post_norm": "post_feedforward_layernorm",
        },
        _OUTER
        | {"v.std_bias": "merger.mean", "v.std_scale": "merger.scale", "mm.input_projection": "merger.projection"},
    ),
}


def in_order_of_trial(names: Iterable[str]) -> list[str]:
    """The mmproj files among these. 16 bits are what the makers release, and 32 add nothing to that."""

    def rank(name: str) -> tuple[bool, int, str]:
        bits = quant_name_of(name).bits or 16
        return bits < 16, abs(bits - 16), name

    found = (x for x in names if re.fullmatch(rf"(?!\.).*mmproj.*{re.escape(SUFFIX)}", Path(x).name, re.IGNORECASE))
    return sorted(found, key=rank)[:MAX_TRIED]


def _named(file: str) -> str:
    return letters_of(quant_name_of(file).model).replace("mmproj", "")


def belongs(tower: Header, model: Header, neighbours: list[str]) -> bool:
    """Another model's tower may fit, and would see nonsense. So names must agree, unless the folder has one model."""
    title = letters_of(model.metadata.get("general.name"))
    is_named_alike = bool(title) and title == letters_of(tower.metadata.get("general.name"))
    is_alone = {_named(name) for name in models_among(neighbours)} <= {_named(model.path.name)}
    return is_named_alike or _named(tower.path.name) == _named(model.path.name) or is_alone


def _require_cycling_axes(model: Header) -> None:
    """A GGUF's config leaves these out, so the client takes the released models': time, row and column in turn."""
    keys = Keys(model.metadata, f"{model.metadata['general.architecture']}.", model.path)
    sections = keys.get("rope.dimension_sections", list[int], [11, 11, 10])[:3]
    pairs = sum(sections)
    if pairs > 32 or sections != [len(range(axis, pairs, 3)) for axis in range(3)]:
        raise NoTowerError(f"{model.path} has RoPE sections of {sections}, which are not supported with images")


def tower_in(kind: TowerKind, header: Header, model: Header) -> tuple[TowerConfig, dict[str, Tensor]]:
    path = header.path
    keys = Keys(header.metadata, "clip.vision.", path)
    projector = keys.raw("projector_type") or header.metadata.get("clip.projector_type")
    if projector != _PROJECTORS[kind]:
        raise NoTowerError(f"{path} is a tower of the kind {projector!r:.100}, and the model needs {_PROJECTORS[kind]}")
    dim = model.metadata.get(f"{model.metadata['general.architecture']}.embedding_length")
    if keys.raw("projection_dim") != dim:
        raise NoTowerError(f"{path} is for a model of width {keys.raw('projection_dim')!r:.20}, and this one has {dim}")
    values: dict[str, object] = {"kind": kind, "output_dim": dim}
    values |= keys.renamed({"block_count": "layers", "embedding_length": "dim", "feed_forward_length": "hidden_dim"})
    values |= keys.renamed({"attention.head_count": "heads", "patch_size": "patch"})
    stored = {name: tensor for name, tensor in header.tensors().items() if not name.startswith(_AUDIO)}
    tensors = renamed(stored, _NAMES[kind], path)
    if kind == "qwen3_5":
        _require_cycling_axes(model)
        values |= {"rope_theta": 1e4, "merge": keys.get("spatial_merge_size", int, 2)}
        values |= keys.renamed({"image_mean": "mean", "image_std": "deviation"})
    else:
        values |= {"rope_theta": 100.0, "merge": keys.get("projector.scale_factor", int, 3), "is_bidirectional": True}
        values |= keys.renamed({"attention.layer_norm_epsilon": "eps"})
        norm, key_matrix = (tensors.get(f"model.layers.0.self_attn.{x}.weight") for x in ("k_norm", "k_proj"))
        if norm and key_matrix:  # No key states these.
            values |= {"head_dim": norm.shape[0], "kv_heads": key_matrix.shape[0] // norm.shape[0]}
    return checked_config(values, path), tensors
