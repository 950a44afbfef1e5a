"""A tower as transformers saves it: among a checkpoint's shards, with its sizes in config.json."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from colibrid.formats.manifest import FLOATS, Tensor
from colibrid.formats.towers.manifest import NoTowerError, TensorNames, checked_config, renamed
from colibrid.ipc.protocol import TowerConfig, TowerKind

# Older releases have the first, and newer ones have the same under "image_processor" in the second.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

Json = Mapping[str, Any]

_QWEN = TensorNames(
    "model.visual.blocks.",
    {
        "norm1": "input_layernorm",
        "attn.qkv": "self_attn.qkv_proj",
        "attn.proj": "self_attn.o_proj",
        "norm2": "post_attention_layernorm",
        "mlp.linear_fc1": "mlp.up_proj",
        "mlp.linear_fc2": "mlp.down_proj",
    },
    {
        "model.visual.patch_embed.proj": "patches.projection",
        "model.visual.pos_embed": "positions",
        "model.visual.merger.norm": "merger.norm",
        "model.visual.merger.linear_fc1": "merger.up_proj",
        "model.visual.merger.linear_fc2": "merger.down_proj",
    },
)
_GEMMA_MATRICES = (*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down")))
_GEMMA_NORMS = (
    *("input_layernorm", "self_attn.q_norm", "self_attn.k_norm", "post_attention_layernorm"),
    *("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
_GEMMA = TensorNames(
    "model.vision_tower.encoder.layers.",
    {f"{name}.linear": name for name in _GEMMA_MATRICES} | {name: name for name in _GEMMA_NORMS},
    {
        "model.vision_tower.patch_embedder.input_proj": "patches.projection",
        "model.vision_tower.patch_embedder.position_embedding_table": "positions",
        "model.vision_tower.std_bias": "merger.mean",
        "model.vision_tower.std_scale": "merger.scale",
        "model.embed_vision.embedding_projection": "merger.projection",
    },
)


def _section(config: Json, key: str) -> Json:
    found = config.get(key)
    return found if isinstance(found, dict) else {}


def _require(vision: Json, origin: object, **supported: object) -> None:
    for key, value in supported.items():
        if (vision.get(key) or value) != value:
            raise NoTowerError(
                f"the vision tower in {origin} sets {key} to {vision[key]!r:.100}, which is not supported"
            )


def _qwen_config(config: Json, processor: Json, origin: object) -> Json:
    vision = _section(config, "vision_config")
    _require(vision, origin, hidden_act="gelu_pytorch_tanh", in_channels=3, deepstack_visual_indexes=[])
    _require(vision, origin, temporal_patch_size=2)
    size = _section(processor, "size")
    return {
        "layers": vision.get("depth", 27),
        "dim": vision.get("hidden_size", 1152),
        "hidden_dim": vision.get("intermediate_size", 4304),
        "heads": vision.get("num_heads", 16),
        "output_dim": vision.get("out_hidden_size", 3584),
        "rope_theta": _section(vision, "rope_parameters").get("rope_theta", 1e4),
        "patch": vision.get("patch_size", 16),
        "merge": vision.get("spatial_merge_size", 2),
        "mean": processor.get("image_mean"),
        "deviation": processor.get("image_std"),
        "min_pixels": processor.get("min_pixels") or size.get("shortest_edge"),
        "max_pixels": processor.get("max_pixels") or size.get("longest_edge"),
    }


def _gemma_config(config: Json, processor: Json, origin: object) -> Json:
    vision, text = _section(config, "vision_config"), _section(config, "text_config")
    _require(vision, origin, hidden_activation="gelu_pytorch_tanh", use_clipped_linears=False, attention_bias=False)
    return {
        "layers": vision.get("num_hidden_layers", 16),
        "dim": vision.get("hidden_size", 768),
        "hidden_dim": vision.get("intermediate_size", 3072),
        "heads": vision.get("num_attention_heads", 12),
        "kv_heads": vision.get("num_key_value_heads", 12),
        "head_dim": vision.get("head_dim", 64),
        "output_dim": text.get("hidden_size"),
        "eps": vision.get("rms_norm_eps"),
        "rope_theta": _section(vision, "rope_parameters").get("rope_theta", 100.0),
        "patch": vision.get("patch_size", 16),
        "merge": vision.get("pooling_kernel_size", 3),
        "tokens": processor.get("max_soft_tokens"),
        "is_bidirectional": text.get("use_bidirectional_attention") == "vision",
        "has_channels_first": False,
    }


class _Kind(NamedTuple):
    prefixes: tuple[str, ...]  # of its tensors' names
    names: TensorNames
    config: Callable[[Json, Json, object], Json]


_KINDS: dict[TowerKind, _Kind] = {
    "qwen3_5": _Kind(("model.visual.",), _QWEN, _qwen_config),
    "gemma4": _Kind(("model.vision_tower.", "model.embed_vision."), _GEMMA, _gemma_config),
}


def is_of_tower(name: str, kind: TowerKind) -> bool:
    return name.startswith(_KINDS[kind].prefixes)


def tower_in(
    kind: TowerKind, documents: Mapping[str, Json], tensors: Mapping[str, Tensor], origin: object
) -> tuple[TowerConfig, dict[str, Tensor]]:
    """`documents` are config.json and any of the processor's files, and `tensors` may include the text model's."""
    own = {name: tensor for name, tensor in tensors.items() if is_of_tower(name, kind)}
    if not own:
        raise NoTowerError(f"{origin} has no vision tower. Pull or add a release that has one")
    if odd := [name for name, tensor in own.items() if tensor.encoding not in FLOATS]:
        raise NoTowerError(f"{odd[0]:.100} in {origin} is quantised, which is not supported in a vision tower")
    older, newer = (documents.get(name, {}) for name in PROCESSOR_FILES)
    values = _KINDS[kind].config(documents["config.json"], _section(newer, "image_processor") or older, origin)
    given = {key: value for key, value in values.items() if value is not None}
    return checked_config(given | {"kind": kind}, origin), renamed(own, _KINDS[kind].names, origin)
