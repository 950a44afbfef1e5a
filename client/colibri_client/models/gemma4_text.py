"""The text model of Google's Gemma 4 MoE: mostly sliding windows, and a dense MLP beside each mixture."""

from typing import Literal

import numpy as np
from msgspec import Struct

from colibri_client.layers.attention import Attention, query_key_norms
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.rope import Rope
from colibri_client.layers.routers import SoftmaxRouter
from colibri_client.layers.sandwich import Sandwich
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import DecoderConfig, Positive, RopeParameters, Scale
from colibri_kernels.ops import GELU_TANH
from colibri_kernels.ops.attention import Heads
from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError

Kind = Literal["sliding_attention", "full_attention"]
_ROPES: dict[Kind, RopeParameters] = {
    "sliding_attention": RopeParameters(rope_theta=1e4),
    "full_attention": RopeParameters("proportional", rope_theta=1e6, partial_rotary_factor=0.25),
}


class Override(Struct, forbid_unknown_fields=True):
    head_dim: Positive | None = None
    num_key_value_heads: Positive | None = None


class Config(DecoderConfig, kw_only=True):
    intermediate_size: Positive
    moe_intermediate_size: Positive
    top_k_experts: Positive
    head_dim: Positive | None = 256
    num_key_value_heads: Positive | None = 4
    layer_types: list[Kind] | None = None
    sliding_window: Positive = 512
    rope_parameters: dict[Kind, RopeParameters] | None = None
    attention_k_eq_v: bool = False
    # Older configs give these two for all full layers, and current ones an override for each.
    global_head_dim: Positive = 512
    num_global_key_value_heads: Positive | None = None
    per_layer_config: dict[str, Override] | None = None
    final_logit_softcapping: Scale | None = None
    max_position_embeddings: Positive = 131072
    tie_word_embeddings: bool = True

    def is_full(self, number: int) -> bool:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ColibriError("config.json must have one of layer_types for each layer")
        is_listed = self.layer_types[number] == "full_attention" if self.layer_types else number % 6 == 5
        return is_listed or number == self.num_hidden_layers - 1

    def heads_in(self, number: int) -> Heads:
        usual = self.heads()
        override = Override()
        if self.per_layer_config is not None:
            numbered = {key.lstrip("0") or "0": value for key, value in self.per_layer_config.items()}
            override = numbered.get(str(number), override)
        elif self.is_full(number):
            override = Override(
                self.global_head_dim, self.num_global_key_value_heads if self.attention_k_eq_v else None
            )
        return Heads(usual.queries, override.num_key_value_heads or usual.kv, override.head_dim or usual.dim)

    def rope_in(self, number: int) -> Rope:
        kind: Kind = "full_attention" if self.is_full(number) else "sliding_attention"
        given = (self.rope_parameters or {}).get(kind, _ROPES[kind])
        if given.factor not in (None, 1):
            raise ColibriError("config.json gives RoPE a factor, which is not supported for gemma4")
        share = given.partial_rotary_factor if given.kind == "proportional" else None
        return Rope(self.heads_in(number).dim, given.rope_theta or 1e4, rotary_fraction=share or 1.0)


def _attention(config: Config, layer: Layer) -> Sublayer:
    heads = config.heads_in(layer.number)
    is_full = config.is_full(layer.number)
    rope = config.rope_in(layer.number)
    if is_full:
        rope = rope.with_stored_divisors(layer.parts.weights)
    attention = Attention(
        layer,
        heads,
        rope,
        scale=1.0,
        norms=query_key_norms(layer, heads.dim, heads.dim) | {"v": RmsNorm(np.ones(heads.dim, np.float32), layer.eps)},
        window=None if is_full else config.sliding_window,
        values_from="k" if is_full and config.attention_k_eq_v else "v",
        sees_images_whole=not is_full,
    )
    return Sandwich([attention], layer.norm("post_attention_layernorm"))


def _feed_forward(config: Config, layer: Layer) -> Sublayer:
    router = SoftmaxRouter(
        layer.matrix("router.proj", config.experts),
        config.top_k_experts,
        expert_scales=layer.vector("router.per_expert_scale", config.experts),
        norm=RmsNorm(layer.vector("router.scale", layer.dim) * np.float32(layer.dim**-0.5), layer.eps),
    )
    dense = Mlp(layer, config.intermediate_size, norm="pre_feedforward_layernorm", activation=GELU_TANH)
    width = config.moe_intermediate_size
    mixture = SparseMoe(layer, router, width, norm="pre_feedforward_layernorm_2", activation=GELU_TANH)
    both: list[Sublayer] = [
        Sandwich([dense], layer.norm("post_feedforward_layernorm_1")),
        Sandwich([mixture], layer.norm("post_feedforward_layernorm_2")),
    ]
    return Sandwich(both, layer.norm("post_feedforward_layernorm"), float(layer.vector("layer_scalar", 1)[0]))


def decoder_of(config: Config, parts: Parts) -> Decoder:
    decoder = causal_lm(config, parts, lambda layer: (_attention(config, layer), _feed_forward(config, layer)))
    return decoder._replace(embedding_scale=config.hidden_size**0.5, logit_cap=config.final_logit_softcapping)


def build(config_json: str, parts: Parts) -> Decoder:
    return decoder_of(parse_json(config_json, Config, "config.json"), parts)
