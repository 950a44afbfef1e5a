"""IBM's Granite 3 MoE: Llama's attention, four multipliers, and a softmax over the chosen experts alone."""

from colibri_client.layers.attention import Attention
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.routers import SoftmaxRouter
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import MixtureConfig, Positive, Scale
from colibrid.common.documents import parse_json


class Config(MixtureConfig, kw_only=True):
    intermediate_size: Positive
    attention_multiplier: Scale = 1.0
    embedding_multiplier: Scale = 1.0
    residual_multiplier: Scale = 1.0
    logits_scaling: Scale = 1.0


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")

    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        scale = config.attention_multiplier
        is_interleaved = config.has_interleaved_rows
        attention = Attention(layer, config.heads(), config.rope(), scale=scale, is_interleaved=is_interleaved)
        router = SoftmaxRouter(
            layer.matrix("block_sparse_moe.router.layer", config.experts), config.num_experts_per_tok
        )
        return attention, SparseMoe(layer, router, config.intermediate_size)

    return causal_lm(config, parts, sublayers)._replace(
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_divisor=config.logits_scaling,
    )
