"""What Qwen3-Next and its successors share: three DeltaNets to each gated attention, and a gated shared expert."""

from typing import Annotated

from msgspec import Meta

from colibri_client.layers.attention import Attention, query_key_norms
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.delta_net import GatedDeltaNet
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.rope import Rope
from colibri_client.layers.routers import SoftmaxRouter
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import Fraction, MixtureConfig, Positive
from colibri_kernels.common.layout import MAX_HEAD_DIM
from colibri_kernels.ops.attention import AXES, TIME
from colibri_kernels.ops.recurrent import DeltaHeads
from colibrid.common.errors import ColibriError


class HybridConfig(MixtureConfig, kw_only=True):
    head_dim: Positive | None = 256
    num_key_value_heads: Positive | None = 2
    partial_rotary_factor: Fraction | None = 0.25
    max_position_embeddings: Positive = 32768
    layer_types: list[str] | None = None  # The daemon has checked their names.
    full_attention_interval: Positive = 4
    linear_conv_kernel_dim: Annotated[int, Meta(ge=2, le=64)] = 4
    linear_num_key_heads: Positive = 16
    linear_num_value_heads: Positive = 32
    linear_key_head_dim: Positive = 128
    linear_value_head_dim: Positive = 128
    intermediate_size: Positive = 5632
    moe_intermediate_size: Positive = 512
    shared_expert_intermediate_size: Positive = 512
    num_experts_per_tok: Positive = 8
    # llama.cpp adds 1 to the norms' weights, and reorders Qwen3.5's value heads. No checkpoint does either.
    norms_include_one: bool = False
    has_tiled_value_heads: bool = False

    def is_recurrent(self, number: int) -> bool:
        if self.layer_types and len(self.layer_types) != self.num_hidden_layers:
            raise ColibriError("config.json must have one of layer_types for each layer")
        if number == self.num_hidden_layers:  # the MTP head
            return False
        if self.layer_types:
            return self.layer_types[number] == "linear_attention"
        return bool((number + 1) % self.full_attention_interval)

    @property
    def norm_offset(self) -> float:
        return 0.0 if self.norms_include_one else 1.0

    def rope(self, dim: int | None = None) -> Rope:
        """Its pairs take a token's time, row and column in turn, until a section is used up. In text they are equal."""
        rope = super().rope(dim)
        sections = self._rope.mrope_section or (self.rope_parameters and self.rope_parameters.mrope_section)
        sections = sections or [11, 11, 10]
        pairs = range(min(rope.dim, MAX_HEAD_DIM) // 2)  # Attention refuses a larger head.
        return rope._replace(axes=tuple(x % AXES if x // AXES < sections[x % AXES] else TIME for x in pairs))

    def delta_net(self, layer: Layer, is_silu: bool = True) -> GatedDeltaNet:
        heads = DeltaHeads(
            self.linear_num_key_heads, self.linear_num_value_heads, self.linear_key_head_dim, self.linear_value_head_dim
        )
        return GatedDeltaNet(layer, heads, self.linear_conv_kernel_dim, self.has_tiled_value_heads, is_silu)


def _attention(config: HybridConfig, layer: Layer) -> Sublayer:
    if config.is_recurrent(layer.number):
        return config.delta_net(layer)
    heads = config.heads()
    return Attention(layer, heads, config.rope(), norms=query_key_norms(layer, heads.dim, heads.dim), is_gated=True)


def feed_forward(config: HybridConfig, layer: Layer, renormalise: bool) -> Sublayer:
    if not layer.has_experts:
        return Mlp(layer, config.intermediate_size)
    router = SoftmaxRouter(layer.matrix("mlp.gate", config.experts), config.num_experts_per_tok, renormalise)
    width = config.shared_expert_intermediate_size
    shared = Mlp(layer, width, "mlp.shared_expert", output_gate=layer.matrix("mlp.shared_expert_gate", 1))
    return SparseMoe(layer, router, config.moe_intermediate_size, shared=shared)


def hybrid_decoder(config: HybridConfig, parts: Parts, renormalise: bool = True) -> Decoder:
    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        return _attention(config, layer), feed_forward(config, layer, renormalise)

    return causal_lm(config, parts, sublayers, config.norm_offset)
