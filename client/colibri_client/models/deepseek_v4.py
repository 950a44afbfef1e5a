"""DeepSeek V4: attention to a window and a compressed past, residual streams, and experts that a token's id may fix."""

from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from colibri_client.layers.compressed_attention import (
    CompressedAttention,
    CompressedIndexer,
    CompressedSizes,
    Compressor,
)
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.mtp import Mtp
from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.rope import Rope
from colibri_client.layers.routers import SqrtSoftplusRouter, routing_table
from colibri_client.layers.sinkhorn_streams import SinkhornMixer, SinkhornStreams, hyper_connected
from colibri_client.layers.streams import StreamNorm
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import Fraction, Iterations, Positive, RopeConfig, Scale, StreamCount
from colibri_kernels.ops import SILU
from colibri_kernels.ops.attention import Heads
from colibrid.common.documents import parse_json
from colibrid.formats.families.deepseek_v4 import SPARSE, Schedule


class Config(RopeConfig, kw_only=True):
    moe_intermediate_size: Positive = 2048
    intermediate_size: Positive | None = None  # transformers takes this for the last
    num_experts_per_tok: Positive = 6
    routed_scaling_factor: Scale = 1.5
    swiglu_limit: Scale = 10.0
    qk_rope_head_dim: Positive | None = None
    partial_rotary_factor: Fraction | None = None
    compress_rope_theta: Annotated[float, Meta(gt=1)] = 160000.0
    q_lora_rank: Positive = 1024
    o_groups: Positive = 8
    o_lora_rank: Positive = 1024
    index_n_heads: Positive = 64
    index_topk: Annotated[int, Meta(gt=0, le=1 << 16)] = 512
    hc_mult: StreamCount = 4
    hc_sinkhorn_iters: Iterations = 20
    hc_eps: Scale = 1e-6
    max_position_embeddings: Positive = 1 << 20


def _rope(config_json: str, head_dim: int, kind: str) -> Rope:
    """Only layers with a compressor use YaRN, and without its gain. transformers saves both kinds' parameters apart."""
    whole = parse_json(config_json, dict[str, Any], "config.json")
    config = parse_json(config_json, Config, "config.json")
    given = whole.get("rope_scaling") or whole.get("rope_parameters") or {}
    by_kind = {"main": {}, "compress": {"attention_factor": 1.0, **given, "rope_theta": config.compress_rope_theta}}
    own = whole | {"rope_scaling": None, "rope_parameters": given.get(kind, by_kind[kind])}
    config = parse_json(msgspec.json.encode(own).decode(), Config, "config.json")
    fraction = config.rotary_fraction
    return config.rope(int(head_dim * fraction) if fraction else config.qk_rope_head_dim or head_dim // 8)


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    schedule = parse_json(config_json, Schedule, "config.json")
    dim = schedule.head_dim
    heads = Heads(config.num_attention_heads, 1, dim)
    sizes = CompressedSizes(heads, schedule.sliding_window, config.q_lora_rank, config.o_groups, config.o_lora_rank)
    streams = SinkhornStreams(config.hc_mult, config.hidden_size, config.hc_sinkhorn_iters, config.hc_eps)
    plain_rope, rope = (_rope(config_json, dim, kind) for kind in ("main", "compress"))
    activation = SILU._replace(limit=config.swiglu_limit)

    def attention(layer: Layer) -> Sublayer:
        kind, ratio = schedule.compression_in(layer.number)
        if not ratio:
            return CompressedAttention(layer, sizes, plain_rope)
        compressor = Compressor(layer, "self_attn.compressor", dim, ratio, kind == SPARSE, rope)
        indexer = None
        if kind == SPARSE:
            index_heads = Heads(config.index_n_heads, 1, schedule.index_head_dim)
            indexer = CompressedIndexer(layer, index_heads, config.q_lora_rank, ratio, config.index_topk, rope)
        return CompressedAttention(layer, sizes, rope, compressor, indexer)

    def mixture(layer: Layer) -> Sublayer:
        experts, top_k = config.experts, config.num_experts_per_tok
        if schedule.is_hashed(layer.number):
            bias = np.zeros(experts, np.float32)
            table = routing_table(layer, "mlp.gate.tid2eid", config.vocab_size, top_k, experts)
        else:
            bias, table = layer.vector("mlp.gate.e_score_correction_bias", experts), None
        scales = np.full(experts, config.routed_scaling_factor, np.float32)
        router = SqrtSoftplusRouter(layer.matrix("mlp.gate", experts), top_k, bias, table, scales)
        width = config.intermediate_size or config.moe_intermediate_size
        shared = Mlp(layer, width, "mlp.shared_experts", activation=activation)
        return SparseMoe(layer, router, width, shared=shared, activation=activation)

    def final_mixer(prefix: str, norm: RmsNorm) -> SinkhornMixer:
        return SinkhornMixer(parts.weights, f"{prefix}hc_head.hc_", streams, norm, is_final=True)

    def mtp_of(layer: Layer, sublayers: list[Sublayer]) -> Mtp:
        prefix = layer.name_of("") if layer.has_tensor("hc_head.hc_fn") else "model."  # A GGUF may have only one.
        state_norm = StreamNorm.shared(layer.norm("hnorm"), streams.number)
        return Mtp(layer, sublayers, state_norm, final_mixer(prefix, layer.norm("shared_head.norm")), streams.number)

    final_norm = final_mixer(
        "model.", RmsNorm(parts.weights.vector("model.norm.weight", streams.dim), config.rms_norm_eps)
    )
    decoder = causal_lm(
        config, parts, lambda layer: hyper_connected(layer, streams, attention, mixture), 0.0, final_norm, mtp_of
    )
    return decoder._replace(streams=streams.number)
