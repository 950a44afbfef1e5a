"""OpenAI's gpt-oss: attention sinks, a window in every other layer, biases everywhere, and a clamped SwiGLU."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from colibri_client.layers.attention import Attention
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.moe import ExpertBiases, SparseMoe
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.routers import SoftmaxRouter
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import MixtureConfig, Positive, RopeParameters, Scale
from colibri_kernels.ops import Activation
from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError

_RELEASED_ROPE = RopeParameters("yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False)


class Config(MixtureConfig, kw_only=True):
    intermediate_size: Positive = 2880
    num_experts_per_tok: Positive = 4
    head_dim: Positive | None = 64
    num_key_value_heads: Positive | None = 8
    attention_bias: bool = True
    sliding_window: Positive = 128
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    swiglu_alpha: Scale = 1.702
    swiglu_limit: Scale = 7.0
    max_position_embeddings: Positive = 131072
    rms_norm_eps: Scale = 1e-5
    rope_theta: Annotated[float, Meta(gt=1)] = 150000.0

    def __post_init__(self) -> None:
        if self.rope_parameters is None and self.rope_scaling is None:
            self.rope_parameters = _RELEASED_ROPE

    def window_in(self, number: int) -> int | None:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ColibriError("config.json must have one of layer_types for each layer")
        is_sliding = self.layer_types[number] == "sliding_attention" if self.layer_types else number % 2 == 0
        return self.sliding_window if is_sliding else None


def _expert_biases(layer: Layer, experts: int, width: int) -> ExpertBiases:
    if layer.has_tensor("mlp.experts.gate_up_proj_bias"):  # gate's and up's alternate, as their rows do
        both = layer.tensor("mlp.experts.gate_up_proj_bias", experts, 2 * width)
        gate, up = np.moveaxis(both.reshape(experts, width, 2), 2, 0)
    else:
        gate, up = (layer.tensor(f"mlp.experts.{name}_proj_bias", experts, width) for name in ("gate", "up"))
    return ExpertBiases.of(gate, up, layer.tensor("mlp.experts.down_proj_bias", experts, layer.dim))


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    heads = config.heads()
    experts = config.experts
    activation = Activation(config.swiglu_alpha, cubic=0.0, limit=config.swiglu_limit, up_offset=1.0)

    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        attention = Attention(
            layer,
            heads,
            config.rope(),
            window=config.window_in(layer.number),
            has_bias=config.attention_bias,
            has_output_bias=config.attention_bias,
            sinks=layer.vector("self_attn.sinks", heads.queries),
        )
        bias = layer.vector("mlp.router.bias", experts)
        router = SoftmaxRouter(layer.matrix("mlp.router", experts), config.num_experts_per_tok, bias=bias)
        biases = _expert_biases(layer, experts, config.intermediate_size)
        return attention, SparseMoe(layer, router, config.intermediate_size, activation=activation, biases=biases)

    return causal_lm(config, parts, sublayers)
