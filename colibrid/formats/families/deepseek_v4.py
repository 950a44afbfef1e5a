"""DeepSeek V4. Its release has DeepSeek's own names for tensors, which we turn into transformers'."""

import re
from collections.abc import Collection
from typing import Annotated, Literal

from msgspec import Meta, Struct

from colibrid.common.sizes import round_up
from colibrid.formats.config_values import Config, Count, Depth, Width, read_as
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_names import MOE, MTP, OUTER, mlp, weights
from colibrid.formats.families.common.options import WINDOWED_OPTIONS, without
from colibrid.formats.families.common.sinkhorn_streams import STREAM_ALIASES, STREAM_TENSORS, streams_config
from colibrid.formats.families.common.state import LayerState
from colibrid.formats.gguf_keys import Keys
from colibrid.ipc.protocol import KV_BLOCK_TOKENS, PAGE_BYTES

SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
_KINDS = {0: SLIDING, 4: SPARSE, 128: HEAVY}
_SQRT_SOFTPLUS_GATING = 4
Ratio = Annotated[int, Meta(ge=1, le=1024)]


class Schedule(Struct):
    """What each layer does and keeps. A release says it by ratios and a count, and transformers by lists of types."""

    num_hidden_layers: Depth
    head_dim: Width = 512
    index_head_dim: Width = 128
    sliding_window: Width = 128
    layer_types: list[str] | None = None  # The daemon checks their names.
    compress_ratios: list[Literal[0, 4, 128]] | None = None
    compress_rates: dict[str, Ratio] | None = None
    compress_rate_csa: Ratio | None = None
    compress_rate_hca: Ratio | None = None
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: Count = 3

    def __post_init__(self) -> None:
        for name in ("layer_types", "compress_ratios", "mlp_layer_types"):
            if 0 < len(getattr(self, name) or ()) < self.num_hidden_layers:
                raise ValueError(f"{name} must have an entry for each of {self.num_hidden_layers} layers")

    def _kind(self, layer: int) -> str:
        if layer == self.num_hidden_layers:  # the MTP head
            return SLIDING
        if self.layer_types:
            return self.layer_types[layer]
        if self.compress_ratios:
            return _KINDS[self.compress_ratios[layer]]
        return SPARSE if layer > 2 and layer % 2 else HEAVY

    def compression_in(self, layer: int) -> tuple[str, int]:
        """The kind of its attention, and how many positions share a compressed row. That is 0 if it has none."""
        rates = self.compress_rates or {}
        sparse = self.compress_rate_csa or rates.get(SPARSE, 4)
        heavy = self.compress_rate_hca or rates.get(HEAVY, 128)
        kind = self._kind(layer)
        return kind, {SLIDING: 0, SPARSE: sparse, HEAVY: heavy}[kind]

    def is_hashed(self, layer: int) -> bool:
        if layer == self.num_hidden_layers:
            return False
        return self.mlp_layer_types[layer] == "hash_moe" if self.mlp_layer_types else layer < self.num_hash_layers


def _layer_states(config: Config, origin: object) -> list[LayerState]:
    # These bring NumPy, which would slow the start of every command.
    from colibri_kernels.common.layout import compressed_values, compressor_values, padded

    schedule = read_as(config, Schedule, origin)
    states = []
    for layer in range(schedule.num_hidden_layers + 1):
        kind, ratio = schedule.compression_in(layer)
        dims = {SLIDING: [], HEAVY: [schedule.head_dim], SPARSE: [schedule.head_dim, schedule.index_head_dim]}[kind]
        # The window that follows them starts on a page, so that all of it can be freed.
        in_block = round_up(sum(compressed_values(dim, ratio) for dim in dims), PAGE_BYTES // 2)
        recurrent = sum(compressor_values(dim, overlaps=kind == SPARSE) for dim in dims)
        window = (padded(schedule.head_dim), schedule.sliding_window + 1)
        states.append(LayerState(in_block // KV_BLOCK_TOKENS, *window, recurrent))
    return states


_OUTER_NAMES = {
    "embed.": "model.embed_tokens.",
    "head.": "lm_head.",
    "hc_head_": "model.hc_head.hc_",
    "norm.": "model.norm.",
    "layers.": "model.layers.",
}
_OUTER_NAME = re.compile("|".join(map(re.escape, _OUTER_NAMES)))
_MATRICES = {"wq_a": "q_a", "wq_b": "q_b", "wkv": "kv", "wgate": "gate", "wo_a": "o_a", "wo_b": "o_b"}
_ALIASES = {
    **STREAM_ALIASES,
    ".attn.": ".self_attn.",
    ".ffn.": ".mlp.",
    ".attn_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
    ".indexer.compressor.": ".compressor.indexer.",
    ".indexer.weights_proj.": ".compressor.indexer.scorer.weights_proj.",
    ".indexer.wq_b.": ".compressor.indexer.q_b_proj.",
    **{f".{theirs}.": f".{ours}_proj." for theirs, ours in _MATRICES.items()},
    **{f"{module}.norm.": f"{module}.kv_norm." for module in ("self_attn", "compressor", "indexer")},
    **{f"shared_experts.w{n}.": f"shared_experts.{x}_proj." for n, x in enumerate(("gate", "down", "up"), 1)},
    ".q_norm.": ".q_a_norm.",
    ".attn_sink": ".sinks",
    ".ape": ".position_bias",
    ".gate.bias": ".gate.e_score_correction_bias",
}


def _rename(name: str) -> str:
    start = _OUTER_NAME.match(name)
    return _OUTER_NAMES[start[0]] + name[start.end() :] if start else name


def _compressor(theirs: str, ours: str) -> dict[str, str]:
    names = {"kv": "kv_proj.weight", "gate": "gate_proj.weight", "norm": "kv_norm.weight", "ape": "position_bias"}
    return {f"{theirs}_compressor_{key}.weight": f"self_attn.{ours}.{name}" for key, name in names.items()}


_LAYER = {
    **MOE,
    **MTP,
    **STREAM_TENSORS,
    **mlp("_shexp", "mlp.shared_experts"),
    **_compressor("attn", "compressor"),
    **_compressor("indexer", "compressor.indexer"),
    **{f"attn_{each}.weight": f"self_attn.{each}_proj.weight" for each in ("q_a", "q_b", "kv")},
    **{f"attn_output_{each}.weight": f"self_attn.o_{each}_proj.weight" for each in "ab"},
    **weights(attn_norm="input_layernorm", attn_q_a_norm="self_attn.q_a_norm", attn_kv_a_norm="self_attn.kv_norm"),
    "attn_sinks.weight": "self_attn.sinks",
    "indexer.attn_q_b.weight": "self_attn.compressor.indexer.q_b_proj.weight",
    "indexer.proj.weight": "self_attn.compressor.indexer.scorer.weights_proj.weight",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "exp_probs_b_vl.bias": "mlp.gate.e_score_correction_bias_vl",  # for images, which we don't give it
    "ffn_gate_tid2eid.weight": "mlp.gate.tid2eid",
}
_OUTER = OUTER | {f"output_hc_{each}.weight": f"model.hc_head.hc_{each}" for each in ("fn", "base", "scale")}
_SIZES = {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.sliding_window": "sliding_window",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "expert_feed_forward_length": "intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "hash_layer_count": "num_hash_layers",
    "rope.dimension_count": "qk_rope_head_dim",
}


def _depth(keys: Keys, tensors: Collection[str]) -> int:
    """ds4's files state an MTP layer, though their block count has none. Such a block would have `nextn` tensors."""
    blocks = keys.get("block_count", int)
    depth = blocks - keys.get("nextn_predict_layers", int, 0)
    is_ordinary = f"blk.{depth}.attn_norm.weight" in tensors and not any(".nextn." in name for name in tensors)
    return blocks if is_ordinary else depth


def _gguf_config(keys: Keys, tensors: Collection[str]) -> Config:
    keys.require("expert_gating_func", (_SQRT_SOFTPLUS_GATING,))
    return {
        **streams_config(keys),
        **{ours: keys.get(theirs, int) for theirs, ours in _SIZES.items()},
        "num_hidden_layers": _depth(keys, tensors),
        "compress_ratios": keys.get("attention.compress_ratios", list[int]),
        "rope_theta": keys.get("rope.freq_base", float, 1e4),
        "compress_rope_theta": keys.get("attention.compress_rope_freq_base", float),
        "norm_topk_prob": keys.get("expert_weights_norm", bool),
        "routed_scaling_factor": keys.get("expert_weights_scale", float),
    }


FAMILY = Family(
    Architecture("deepseek4", _gguf_config, _LAYER, _OUTER, has_sliding_window=True, has_clamp=True),
    defaults={"num_experts_per_tok": 6},
    experts_key="n_routed_experts",
    supported={
        **without(WINDOWED_OPTIONS, "swiglu_limit", "partial_rotary_factor"),
        "scoring_func": ("sqrtsoftplus",),
        "norm_topk_prob": (True,),
        "n_shared_experts": (1,),
        "num_key_value_heads": (1,),
    },
    layer_types=tuple(_KINDS.values()),
    rope_kinds=("main", "compress"),
    layer_states=_layer_states,
    matrix_names=("w1", "w3", "w2"),
    has_linear_up=False,
    rename=_rename,
    aliases=_ALIASES,
    ignored=("mtp.", "vision.", "aligner.", "image_"),
    integer_tensors=(".tid2eid",),
    has_mtp=True,
    mtp_names={"mtp.0.norm.": "shared_head.norm.", "mtp.0.hc_head_": "hc_head.hc_", "mtp.0.": ""},
    not_in_mtp=(".compressor.", ".tid2eid"),
)
