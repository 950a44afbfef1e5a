"""The text model of Z.ai's GLM-5.3-Flash."""

from collections.abc import Collection
from typing import Annotated, NamedTuple

from msgspec import UNSET, Meta, Struct, UnsetType

from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import Config, Depth, Taps, Width, read_as
from colibrid.formats.families import deepseek_v32
from colibrid.formats.families.common.family import Architecture
from colibrid.formats.families.common.gguf_names import ATTENTION, weights
from colibrid.formats.families.common.options import without
from colibrid.formats.families.common.sinkhorn_streams import STREAM_ALIASES, STREAM_TENSORS, streams_config
from colibrid.formats.families.common.state import LayerState
from colibrid.formats.gguf_keys import Keys

_LINEAR, _INDEXED = "linear_attention", "indexed_attention"
_USUAL_BOUND = -5.0
Bound = Annotated[float, Meta(lt=0)] | None


class LinearAttention(NamedTuple):
    heads: int
    dim: int
    taps: int
    decay_bound: float | None


class _ReleasedSizes(Struct):
    num_heads: Width | None = None
    head_dim: Width | None = None
    short_conv_kernel_size: Taps | None = None
    gate_lower_bound: Bound | UnsetType = UNSET
    safe_gate: bool = True


class Schedule(Struct):
    """What each layer does and keeps. A release has linear attention's sizes in a part of their own."""

    num_hidden_layers: Depth
    kv_lora_rank: Width
    layer_types: list[str] | None = None  # The daemon checks their names.
    index_head_dim: Width = 128
    index_kpool: Annotated[int, Meta(ge=1, le=1024)] = 16
    linear_num_heads: Width = 64
    linear_head_dim: Width = 128
    linear_conv_kernel_dim: Taps = 4
    linear_lower_bound: Bound = _USUAL_BOUND
    linear_attn_config: _ReleasedSizes | None = None

    def __post_init__(self) -> None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have an entry for each of {self.num_hidden_layers} layers")

    def is_linear(self, layer: int) -> bool:
        if layer == self.num_hidden_layers:  # the MTP head
            return False
        return self.layer_types[layer] == _LINEAR if self.layer_types else layer % 4 != 3

    def linear_attention(self) -> LinearAttention:
        given = self.linear_attn_config or _ReleasedSizes(safe_gate=False)
        bound = self.linear_lower_bound if given.gate_lower_bound is UNSET else given.gate_lower_bound
        return LinearAttention(
            given.num_heads or self.linear_num_heads,
            given.head_dim or self.linear_head_dim,
            given.short_conv_kernel_size or self.linear_conv_kernel_dim,
            bound or (_USUAL_BOUND if given.safe_gate else None),
        )


def _layer_states(config: Config, origin: object) -> list[LayerState]:
    # These bring NumPy, which would slow the start of every command.
    from colibri_kernels.common.layout import padded
    from colibri_kernels.ops.recurrent import DeltaHeads

    schedule = read_as(config, Schedule, origin)
    heads, dim, taps, _ = schedule.linear_attention()
    linear = LayerState(
        recurrent=DeltaHeads(heads, heads, dim, dim).state_values + (taps - 1) * padded(3 * heads * dim)
    )
    # An indexer keeps each position's key and gate, and a key for each pool.
    index_key = padded(schedule.index_head_dim)
    latent = LayerState(kept=padded(schedule.kv_lora_rank) + 2 * index_key + index_key // schedule.index_kpool)
    return [linear if schedule.is_linear(layer) else latent for layer in range(schedule.num_hidden_layers + 1)]


_LAYER = {
    **deepseek_v32.INDEXED_TENSORS,
    **ATTENTION,
    **STREAM_TENSORS,
    **{f"ssm_conv1d_{each}.weight": f"self_attn.{each}_conv1d.weight" for each in "qkv"},
    **{f"ssm_{each}.weight": f"self_attn.{each}_proj.weight" for each in ("f_a", "f_b", "g_a", "g_b")},
    **{f"indexer_compressor_{x}.weight": f"self_attn.indexer.index_kpool_compress_{x}" for x in ("ape", "gate")},
    **weights(ssm_beta="self_attn.b_proj", ssm_norm="self_attn.o_norm"),
    "ssm_a": "self_attn.decay_rate",
    "ssm_dt.bias": "self_attn.dt_bias",
}
_CONVOLUTIONS = {f"ssm_conv1d_{each}.weight": (1, 3) for each in "qkv"}


def _gguf_config(keys: Keys, tensors: Collection[str]) -> Config:
    depth = keys.get("block_count", int) - keys.get("nextn_predict_layers", int, 0)
    keys.require("attention.indexer.kpool_select_tail", (True,))
    if abs(keys.get("attention.layer_norm_epsilon", float, 1e-6) / 1e-6 - 1) > 1e-6:
        raise ColibriError(f"{keys.path} has an attention.layer_norm_epsilon other than 1e-6, which is not supported")
    config = deepseek_v32.indexed_config(keys, tensors) | streams_config(keys)
    if are_full := keys.get("attention.indexer.types", list[bool], []):
        config["indexer_types"] = ["full" if is_full else "shared" for is_full in are_full]
    return config | {
        "layer_types": [
            _INDEXED if heads else _LINEAR for heads in keys.get("attention.head_count_kv", list[int])[:depth]
        ],
        "num_key_value_heads": 1,
        "rope_parameters": None,
        "index_kpool": keys.get("attention.indexer.kpool", int),
        "linear_num_heads": keys.get("attention.head_count", int),
        "linear_head_dim": keys.get("kda.head_dim", int),
        "linear_conv_kernel_dim": keys.get("ssm.conv_kernel", int),
        "linear_lower_bound": keys.get("kda.gate_lower_bound", float, 0.0) or None,
    }


FAMILY = deepseek_v32.FAMILY._replace(
    gguf=Architecture(
        "glm5-next", _gguf_config, _LAYER, other_names=("glm5next",), has_clamp=True, dropped_axes=_CONVOLUTIONS
    ),
    supported={
        **without(deepseek_v32.FAMILY.supported, "swiglu_limit", "rope_interleave"),
        **dict.fromkeys(("index_kpool_always_select_tail", "mla_use_nope", "mhc"), (True,)),
        "qk_rope_head_dim": (0,),
    },
    layer_types=(_LINEAR, "full_attention", *deepseek_v32.FAMILY.layer_types),
    layer_states=_layer_states,
    has_linear_up=False,
    aliases={**STREAM_ALIASES, "model.language_model.": "model.", ".forget_gate.": "."},
    ignored=("model.visual.",),
    not_in_mtp=("_hc.",),
)
