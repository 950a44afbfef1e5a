"""Z.ai's GLM-5: DeepSeek V3, with an indexer in some layers whose selected positions the next ones share."""

from typing import Annotated, Literal

from msgspec import Meta

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.indexer import Indexer
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import Positive, Scale
from colibri_client.models.common.deepseek import IndexedConfig
from colibri_kernels.ops.attention import Selection
from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError

Kinds = list[Literal["full", "shared"]]


class Config(IndexedConfig, kw_only=True):
    indexer_types: Kinds | None = None
    index_topk_pattern: Annotated[str, Meta(pattern="^[FS]*$")] | Kinds | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2
    max_position_embeddings: Positive = 202752
    rms_norm_eps: Scale = 1e-5

    def indexed_layers(self) -> list[int]:
        layers = range(self.num_hidden_layers)
        kinds = self.indexer_types or self.index_topk_pattern
        if kinds:
            if len(kinds) < len(layers) or kinds[0] not in ("full", "F"):
                raise ColibriError("config.json must give each layer an indexer type, and the first a full one")
            return [number for number in layers if kinds[number] in ("full", "F")]
        offset = self.index_skip_topk_offset
        period = max(self.index_topk_freq, 1)
        return [number for number in layers if not max(number - offset + 1, 0) % period]


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    indexed = config.indexed_layers()
    # Most containers have no indexer at all. One that has any must have them all.
    is_sparse = any(f"model.layers.{number}.self_attn.indexer.wk.weight" in parts.weights for number in indexed)

    def indexer(layer: Layer) -> Indexer | Selection | None:
        if layer.number == config.num_hidden_layers:  # The MTP layer shares no selection.
            return config.indexer(layer, is_interleaved=True) if layer.has("self_attn.indexer.wk") else None
        if not is_sparse:
            return None
        return config.indexer(layer, is_interleaved=True) if layer.number in indexed else Selection(config.index_topk)

    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        return config.attention(layer, indexer(layer)), config.feed_forward(layer)

    return causal_lm(config, parts, sublayers)._replace(exact_tokens=None if is_sparse else config.index_topk)
