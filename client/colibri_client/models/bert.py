"""Google's BERT. It gives each token's final state, or as a reranker a score."""

from msgspec import Struct

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.encoder import (
    BidirectionalAttention,
    FinalStates,
    GeluMlp,
    LayerNorm,
    LearntPositions,
    Linear,
)
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.models.common.config import Positive, Scale
from colibri_kernels.common.layout import MAX_HEAD_DIM, kv_head_values
from colibri_kernels.ops.attention import Heads
from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError


class Config(Struct):
    num_hidden_layers: Positive
    vocab_size: Positive = 30522
    hidden_size: Positive = 768
    num_attention_heads: Positive = 12
    intermediate_size: Positive = 3072
    max_position_embeddings: Positive = 512
    type_vocab_size: Positive = 2
    layer_norm_eps: Scale = 1e-12
    id2label: dict[str, str] | None = None
    num_labels: int | None = None

    def heads(self) -> Heads:
        count = self.num_attention_heads
        if self.hidden_size % count or self.hidden_size // count > MAX_HEAD_DIM:
            raise ColibriError(
                f"config.json calls for {count} heads in a hidden_size of {self.hidden_size}. They must divide it "
                f"evenly, and have a size of at most {MAX_HEAD_DIM}"
            )
        return Heads(count, count, self.hidden_size // count)


def _reranking_head(config: Config, parts: Parts) -> FinalStates:
    labels = len(config.id2label) if config.id2label else config.num_labels or 2
    if labels != 1:
        raise ColibriError(f"config.json describes a classifier with {labels} labels. A reranker has one score")
    dim = config.hidden_size
    pooler = Linear.load(parts.weights, ["pooler.dense"], dim, dim)
    return FinalStates((pooler, Linear.load(parts.weights, ["classifier"], 1, dim)))


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    weights = parts.weights
    dim, eps, heads = config.hidden_size, config.layer_norm_eps, config.heads()
    context, token_types = config.max_position_embeddings, config.type_vocab_size
    embedding = weights.matrix("model.embed_tokens.weight", config.vocab_size, dim)
    sublayers: list[Sublayer] = [
        LearntPositions(
            weights.matrix("embeddings.token_type_embeddings.weight", token_types, dim),
            weights.matrix("embeddings.position_embeddings.weight", context, dim),
            LayerNorm.load(weights, "embeddings.LayerNorm", dim, eps),
        )
    ]
    kv = parts.kv.reserve(heads.kv * kv_head_values(heads.dim))
    for number in range(config.num_hidden_layers):
        layer = Layer(parts, number, dim, eps)
        sublayers += [BidirectionalAttention(layer, heads, kv), GeluMlp(layer, config.intermediate_size)]
    end = _reranking_head(config, parts) if parts.task == "reranking" else FinalStates()
    return Decoder(embedding, sublayers, end, None, context, is_causal=False, token_types=token_types)
