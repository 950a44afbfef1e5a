"""Ai2's OLMoE: Llama's attention, but it normalises all of a token's queries, and all of its keys, as one row."""

from colibri_client.layers.attention import Attention, query_key_norms
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.routers import SoftmaxRouter
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import MixtureConfig, Positive, Scale
from colibrid.common.documents import parse_json


class Config(MixtureConfig, kw_only=True):
    intermediate_size: Positive
    num_experts_per_tok: Positive = 8
    norm_topk_prob: bool = False
    max_position_embeddings: Positive = 4096
    rms_norm_eps: Scale = 1e-5


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    heads = config.heads()

    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        norms = query_key_norms(layer, heads.queries * heads.dim, heads.kv * heads.dim)
        router = SoftmaxRouter(
            layer.matrix("mlp.gate", config.experts), config.num_experts_per_tok, config.norm_topk_prob
        )
        return Attention(layer, heads, config.rope(), norms=norms), SparseMoe(layer, router, config.intermediate_size)

    return causal_lm(config, parts, sublayers)
