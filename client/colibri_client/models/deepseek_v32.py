"""DeepSeek V3.2: V3, in whose every layer an indexer chooses the positions to attend to.

Its makers also rotate the indexer's queries and keys, to round them to FP8. That changes no exact score.
"""

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import Positive
from colibri_client.models.common.deepseek import IndexedConfig
from colibrid.common.documents import parse_json


class Config(IndexedConfig, kw_only=True):
    index_n_heads: Positive = 64
    n_group: Positive = 8
    topk_group: Positive = 4
    max_position_embeddings: Positive = 163840


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")

    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        return config.attention(layer, config.indexer(layer, is_interleaved=False)), config.feed_forward(layer)

    return causal_lm(config, parts, sublayers)
