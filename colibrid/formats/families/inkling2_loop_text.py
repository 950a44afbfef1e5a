"""The text model of Thinking Machines' Inkling 2 Mini. Its tensors keep most of the names that its release has."""

import re
from collections.abc import Collection
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import Config, Count, Depth, Taps, Width, read_as
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_names import EXPERTS, OUTER, weights
from colibrid.formats.families.common.options import WINDOWED_OPTIONS
from colibrid.formats.families.common.state import LayerState
from colibrid.formats.gguf_keys import Keys

_SLIDING, _FULL = "hybrid_sliding", "hybrid"
Passes = Annotated[int, Meta(ge=1, le=16)]


class Loop(NamedTuple):
    layers: range
    passes: int
    gate_rank: int


class _ReleasedLoop(Struct):
    core_start: Depth | None = None
    core_end: Depth | None = None
    num_passes: Passes | None = None
    gate_rank: Width | None = None


class Schedule(Struct):
    """What each layer does and keeps. Several keys have one name in a release, and another in transformers."""

    num_hidden_layers: Depth
    hidden_size: Width
    num_key_value_heads: Width = 8
    head_dim: Width = 128
    swa_num_key_value_heads: Width = 8
    swa_head_dim: Width = 128
    sliding_window_size: Width = 1024
    sliding_window: Width | None = None
    conv_kernel_size: Taps = 4
    sconv_kernel_size: Taps | None = None
    layer_types: list[str] | None = None  # The daemon checks their names.
    local_layer_ids: list[Count] | None = None
    n_layers_per_attn_res_block: Depth = 6
    loop_layer_index_start: Depth = 6
    loop_layer_index_end: Depth = 18
    loop_num_passes: Passes = 3
    loop_gate_rank: Width = 64
    loop_config: _ReleasedLoop | None = None

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have an entry for each of {self.num_hidden_layers} layers")
        layers, size = self.loop().layers, self.n_layers_per_attn_res_block
        if not layers or layers.stop > self.num_hidden_layers or layers.start % size or layers.stop % size:
            raise ValueError(
                f"the loop from layer {layers.start} to {layers.stop} must be whole blocks of {size} layers"
            )

    def loop(self) -> Loop:
        given = self.loop_config or _ReleasedLoop()
        layers = range(given.core_start or self.loop_layer_index_start, given.core_end or self.loop_layer_index_end)
        return Loop(layers, given.num_passes or self.loop_num_passes, given.gate_rank or self.loop_gate_rank)

    def passes_of(self, layer: int) -> int:
        return self.loop().passes if layer in self.loop().layers else 1

    @property
    def taps(self) -> int:
        return self.sconv_kernel_size or self.conv_kernel_size

    def window_in(self, layer: int) -> int | None:
        if self.layer_types:
            is_sliding = self.layer_types[layer] == _SLIDING
        else:
            is_sliding = layer % 6 != 5 if self.local_layer_ids is None else layer in self.local_layer_ids
        return self.sliding_window or self.sliding_window_size if is_sliding else None

    def kv_heads(self, layer: int) -> tuple[int, int]:
        """Their number and size."""
        if self.window_in(layer):
            return self.swa_num_key_value_heads, self.swa_head_dim
        return self.num_key_value_heads, self.head_dim


def _layer_states(config: Config, origin: object) -> list[LayerState]:
    from colibri_kernels.common.layout import padded  # It brings NumPy, which would slow the start of every command.

    schedule = read_as(config, Schedule, origin)
    states = []
    for layer in range(schedule.num_hidden_layers):
        heads, dim = schedule.kv_heads(layer)
        passes, window = schedule.passes_of(layer), schedule.window_in(layer) or 0
        kv = passes * heads * (dim + padded(dim))
        convolved = 2 * padded(heads * dim) + 2 * padded(schedule.hidden_size)
        recurrent = passes * (schedule.taps - 1) * convolved
        states.append(LayerState(0 if window else kv, kv if window else 0, window, recurrent, passes))
    return [*states, LayerState()]  # It has no MTP layer.


_QUERY = re.compile(r"model\.attn_res\.(attn|mlp)_queries\.(\d{1,9})", re.ASCII)
_BARE_MATRIX = re.compile(r"(\.(?:down|gain|forget))_weight$|(\.weight_proj)$")
_PREFIX = re.compile(r"^model\.(llm|language_model)\.")


def _rename(name: str) -> str:
    name = _PREFIX.sub("model.", name)
    if query := _QUERY.fullmatch(name):  # The first layer's attention has none, so those count from the second.
        return f"model.layers.{int(query[2]) + (query[1] == 'attn')}.{query[1]}_query"
    return _BARE_MATRIX.sub(r"\1\2.weight", name)


_ATTENTION = {"q": "wq_du", "k": "wk_dv", "v": "wv_dv", "output": "wo_ud", "gate": "gate_attn", "rel": "wr_du"}
_GATES = {"q": "attn", "k": "k", "v": "v", "ffn": "mlp"}
_LAYER = {
    **EXPERTS,
    **weights(**{f"attn_{theirs}": f"attn.{ours}" for theirs, ours in _ATTENTION.items()}),
    **weights(**{f"attn_{each}_inp_norm": f"{each}_input_norm" for each in "qkv"}),
    **weights(**{f"attn_{each}_conv": f"attn.{each}_sconv" for each in "kv"}),
    **weights(**{f"attn_{each}_conv_proj": f"attn.{each}_sconv.weight_proj" for each in "kv"}),
    **weights(attn_norm="attn_norm", ffn_norm="mlp_norm", attn_sink_proj="attn.attn_sink_proj"),
    **weights(attn_post_conv="attn_sconv", ffn_post_conv="mlp_sconv", ffn_gate_inp="mlp.gate"),
    **{
        f"loop_{theirs}_ctrl_{part}.weight": f"controllers.{ours}.{part}.weight"
        for theirs, ours in _GATES.items()
        for part in ("down", "gain", "forget")
    },
    **{f"attn_{each}_clip.weight": f"attn.{each}_l2_clip.scale" for each in ("q", "rel")},
    "attn_rel_bias.weight": "attn.rel_logits_proj.transposed",
    "attn_res_query.weight": "attn_query",
    "ffn_res_query.weight": "mlp_query",
    "loop_msg_query.weight": "message_queries",
    "exp_probs_b.bias": "mlp.gate.bias",
}
_OUTER = (
    OUTER | weights(token_embd_norm="model.embed_norm") | {"output_res_query.weight": "model.attn_res.output_query"}
)
_KEYS = {
    "vocab_size_unpadded": "unpadded_vocab_size",
    "expert_feed_forward_length": "intermediate_size",
    "expert_weights_scale": "route_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "shortconv.l_cache": "conv_kernel_size",
    "activation.situ_beta": "mlp_gate_softcap",
    "activation.situ_linear_beta": "mlp_up_softcap",
    "attn_res.block_size": "n_layers_per_attn_res_block",
    "attention.sliding_window": "sliding_window_size",
    "attention.key_length_swa": "swa_head_dim",
    "attention.relative_length": "d_rel",
    "attention.relative_extent": "rel_extent",
    "attention.qk_clip": "qk_l2_clip_threshold",
    "attention.relative_clip": "rel_l2_clip_threshold",
    "attention.log_scale_floor": "log_scaling_n_floor",
    "attention.log_scale_alpha": "log_scaling_alpha",
    "loop.start": "loop_layer_index_start",
    "loop.end": "loop_layer_index_end",
    "loop.count": "loop_num_passes",
    "loop.gate_rank": "loop_gate_rank",
}


def _gguf_config(keys: Keys, _: Collection[str]) -> Config:
    are_sliding = keys.get("attention.sliding_window_pattern", list[bool])
    config: Config = {ours: keys.get(theirs, int | float) for theirs, ours in _KEYS.items()}  # type: ignore[arg-type]
    for theirs, ours in (("head_count", "num_attention_heads"), ("head_count_kv", "num_key_value_heads")):
        counts = keys.get_each(f"attention.{theirs}", int)
        by_kind = set(zip(are_sliding, counts * len(are_sliding), strict=False))
        if len(by_kind) != len(set(are_sliding)):
            raise ColibriError(f"{keys.path} must have one attention.{theirs} for each kind of layer")
        config[ours] = counts[0] if counts else 0
        config |= {f"swa_{ours}" if is_sliding else ours: count for is_sliding, count in sorted(by_kind)}
    return config | {"layer_types": [_SLIDING if each else _FULL for each in are_sliding]}


FAMILY = Family(
    Architecture(
        "inkling2_loop", _gguf_config, _LAYER, _OUTER, has_sliding_window=True, dropped_axes={"_conv.weight": (1, 3)}
    ),
    defaults={"num_experts_per_tok": 8},
    experts_key="n_routed_experts",
    supported={
        **WINDOWED_OPTIONS,
        **dict.fromkeys(("q_bias", "o_bias"), (False,)),
        **dict.fromkeys(("use_value_norm_no_gamma", "attn_res_normalize_values"), (True,)),
        "n_shared_experts": (0,),
        "scoring_func": ("sigmoid",),
    },
    layer_types=(_SLIDING, _FULL),
    layer_states=_layer_states,
    gate_up="model.layers.{layer}.mlp.experts.w13_weight",
    down="model.layers.{layer}.mlp.experts.w2_weight",
    single=None,
    has_interleaved_experts=True,
    has_linear_up=False,
    rename=_rename,
    aliases={"model.embed.": "model.embed_tokens.", "model.unembed.": "lm_head."},
    ignored=("model.visual.", "model.vision_tower.", "model.audio.", "model.mtp.", "mtp."),
)
