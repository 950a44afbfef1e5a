"""Alibaba's Qwen3 MoE."""

from collections.abc import Collection

from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import MAX_LAYERS, Config, count_in, shown
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_config import softmax_config
from colibrid.formats.families.common.gguf_names import ATTENTION, MOE, QK_NORMS
from colibrid.formats.families.common.options import WINDOWED_OPTIONS
from colibrid.formats.gguf_keys import Keys


def _moe_layers(config: Config, depth: int, origin: object) -> list[int]:
    step = count_in({"decoder_sparse_step": 1} | config, "decoder_sparse_step", MAX_LAYERS, origin)
    dense = config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise ColibriError(f"{origin}: mlp_only_layers must be a list, not {shown(dense)}")
    return [layer for layer in range(step - 1, depth, step) if layer not in dense]


def _gguf_config(keys: Keys, tensors: Collection[str]) -> Config:
    """Only ollama's files say whether the chosen experts' weights are renormalised."""
    return softmax_config(keys, tensors) | {"norm_topk_prob": keys.get("norm_top_k_prob", bool, True)}


FAMILY = Family(
    Architecture("qwen3moe", _gguf_config, ATTENTION | QK_NORMS | MOE),
    defaults={"num_experts_per_tok": 8},
    moe_layers=_moe_layers,
    supported={**WINDOWED_OPTIONS, "use_sliding_window": (False,)},
)
