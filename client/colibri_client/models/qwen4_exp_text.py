"""The text model of Alibaba's Qwen3.8-Flash-Next: Qwen3.5 with residual streams, sparse attention and n-grams."""

import dataclasses
from typing import Annotated

import numpy as np
from msgspec import Meta

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.mtp import Mtp
from colibri_client.layers.ngrams import NgramEmbedding, NgramHash
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.sparse_attention import GroupIndexer, SparseAttention
from colibri_client.layers.streams import HyperConnection, StreamMixer, StreamNorm, Streams
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import Fraction, Positive
from colibri_client.models.common.qwen_hybrid import HybridConfig, feed_forward
from colibri_kernels.common.layout import Ints1D
from colibri_kernels.ops.attention import Heads
from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError

Few = Annotated[int, Meta(ge=2, le=16)]
Token = Annotated[int, Meta(ge=0, le=1 << 31)]
Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
_GGUF_TABLE = "model.ngram_embedding"  # A GGUF has only one.


class Config(HybridConfig, kw_only=True):
    partial_rotary_factor: Fraction | None = None
    num_experts_per_tok: Positive = 10
    norm_topk_prob: bool = True
    output_gate_type: str | None = None
    hc_count: Few = 4
    hc_lowrank: Positive = 320
    indexer_n_heads: Positive
    indexer_head_dim: Positive
    indexer_budget: Annotated[int, Meta(ge=1, le=1 << 16)]
    indexer_compress_ratio: Positive
    ple_layer_ids: list[int] | None = None  # They count from 1.
    ple_embed_dim: Positive | None = None
    ple_conv_kernel_size: Few = 4
    ngram_size: Few = 3
    heads_per_ngram: Annotated[int, Meta(ge=1, le=64)] = 8
    eos_token_id: Token | Annotated[list[Token], Meta(min_length=1)] | None = None
    ngram_hash: dict[str, list[Int64]] | None = None  # from a GGUF's keys. A checkpoint has it in tensors


def _ngram_embedding(config: Config, layer: Layer, sizes: Streams) -> NgramEmbedding:
    weights = layer.parts.weights
    prefix = f"model.layers.{layer.number}.ple.ple_embedding"
    heads = (config.ngram_size - 1) * config.heads_per_ngram
    columns, odd = divmod(config.ple_embed_dim or config.hidden_size, heads)
    end_token = config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id
    if odd or end_token is None:
        raise ColibriError(f"config.json needs an eos_token_id, and a ple_embed_dim that divides among {heads} heads")

    def constants(name: str, length: int) -> Ints1D:
        if config.ngram_hash and len(config.ngram_hash.get(name, ())) == length:
            return np.array(config.ngram_hash[name], np.int64)
        return weights.integers(f"{prefix}.{name}", length)

    ranges = (constants(f"ngram_heads_{name}", heads) for name in ("offsets", "vocab_sizes"))
    hashing = NgramHash(constants("layer_multipliers", config.ngram_size), next(ranges), next(ranges), end_token)
    table = weights.table(_GGUF_TABLE if config.ngram_hash else f"{prefix}.ngram_embedding", columns)
    return NgramEmbedding(layer, sizes, table, hashing, config.ple_conv_kernel_size)


def _attention(config: Config, layer: Layer) -> Sublayer:
    if config.is_recurrent(layer.number):
        return config.delta_net(layer, is_silu=config.output_gate_type != "sigmoid")
    index_heads = Heads(config.indexer_n_heads, 1, config.indexer_head_dim)
    indexer = GroupIndexer(layer, index_heads, config.rope(), config.indexer_budget, config.indexer_compress_ratio)
    return SparseAttention(layer, config.heads(), config.rope(), indexer)


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    sizes = Streams(config.hc_count, config.hidden_size, config.hc_lowrank, config.rms_norm_eps, config.norm_offset)

    def sublayers_of(layer: Layer) -> list[Sublayer]:
        first, second = (
            StreamMixer(parts.weights, f"model.layers.{layer.number}.{name}_hyper_connection", sizes)
            for name in ("attn", "mlp")
        )
        mixed = dataclasses.replace(
            layer, replaced_norms={"input_layernorm": first, "post_attention_layernorm": second}
        )
        ngrams = [_ngram_embedding(config, layer, sizes)] if layer.number + 1 in (config.ple_layer_ids or ()) else []
        mixture = feed_forward(config, mixed, config.norm_topk_prob)
        return [*ngrams, HyperConnection(_attention(config, mixed), first), HyperConnection(mixture, second)]

    def final_mixer(prefix: str) -> StreamMixer:
        return StreamMixer(parts.weights, f"{prefix}.hyper_connection_mixer", sizes, has_gates=False)

    def mtp_of(layer: Layer, sublayers: list[Sublayer]) -> Mtp:
        prefix = f"model.layers.{layer.number}"
        state_norm = StreamNorm.of(parts.weights, f"{prefix}.hnorm", sizes)
        return Mtp(layer, sublayers, state_norm, final_mixer(prefix), sizes.number)

    decoder = causal_lm(config, parts, sublayers_of, config.norm_offset, final_mixer("model"), mtp_of)
    return decoder._replace(streams=sizes.number)
