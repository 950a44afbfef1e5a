"""Translates a GGUF's metadata into the equivalent config.json. Each family adds its own part."""

from pathlib import Path

from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import Config
from colibrid.formats.families import FAMILIES
from colibrid.formats.families.common.family import Architecture
from colibrid.formats.families.common.gguf_config import rope_of
from colibrid.formats.gguf.header import Metadata
from colibrid.formats.gguf_keys import Keys

# Keys that differ only in name: GGUF's, and config.json's.
_RENAMED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
# Keys that change the maths, each with the values that we implement.
_SUPPORTED = {
    **dict.fromkeys(("swiglu_clamp", "attention.rope_pattern"), (0,)),
    **dict.fromkeys(("attn_logit_softcapping", "attention.clamp_kqv", "attention.temperature_scale"), (0,)),
    **dict.fromkeys(("attention.shared_kv_layers", "rope.scale_linear"), (0,)),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), (1,)),
}


def family_of(metadata: Metadata, path: Path) -> tuple[str, Architecture]:
    """The family's name, and how llama.cpp writes it. Only their experts tell Mixtral's files from Llama's."""
    name = Keys(metadata, "general.", path).get("architecture", str)
    architectures = {model_type: family.gguf for model_type, family in FAMILIES.items() if family.gguf}
    supported = sorted({each.name for each in architectures.values()})
    if not any(name in (each.name, *each.other_names) for each in architectures.values()):
        raise ColibriError(
            f"{path}: the architecture {name!r:.100} is not supported. Supported: {', '.join(supported)}"
        )
    has_experts = bool(Keys(metadata, f"{name}.", path).get("expert_count", int, 0))
    for model_type, architecture in architectures.items():
        is_named = name in (architecture.name, *architecture.other_names)
        if is_named and has_experts == (FAMILIES[model_type].moe_layers is not None):
            return model_type, architecture._replace(name=name)
    kind = "experts" if has_experts else "no experts"
    raise ColibriError(f"{path} is a {name} model with {kind}, which is not supported")


def config_of(metadata: Metadata, shapes: dict[str, tuple[int, ...]], path: Path) -> Config:
    model_type, architecture = family_of(metadata, path)
    keys = Keys(metadata, f"{architecture.name}.", path)
    for key, supported in _SUPPORTED.items():
        keys.require(key, supported)
    keys.require("attention.causal", (not FAMILIES[model_type].is_encoder,))
    may_be_linear = "linear" in FAMILIES[model_type].supported.get("rope_type", ())
    keys.require("rope.scaling.type", ("none", "yarn", "linear") if may_be_linear else ("none", "yarn"))
    for key in () if architecture.has_clamp else ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        keys.require(key, (0,))
    if not architecture.has_sliding_window:
        keys.require("attention.sliding_window", (0,))
    if any(key.startswith("prism.hadamard.") for key in metadata):
        raise ColibriError(f"{path} has weights that were rotated (prism.hadamard), which is not supported")
    if "token_embd.weight" not in shapes:
        raise ColibriError(f"{path} has no token_embd.weight, so it is not a whole model")
    config = {
        "model_type": model_type,
        "vocab_size": shapes["token_embd.weight"][0],
        "tie_word_embeddings": "output.weight" not in shapes,
        "num_hidden_layers": keys.get("block_count", int) - keys.get("nextn_predict_layers", int, 0),
        "rope_parameters": rope_of(keys, may_be_linear),
    }
    return config | keys.renamed(_RENAMED) | architecture.config(keys, shapes)
