"""The text model of Thinking Machines' Inkling 2 Mini: looped layers over attention residuals, with no RoPE."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from colibri_client.layers.block_residuals import Blocks, MessageGate, NormOfBlocks
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.looped import BlockLayer, LoopedStack
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Layer, Parts
from colibri_client.layers.relative_attention import RelativeAttention, RelativeSizes
from colibri_client.layers.routers import SigmoidRouter
from colibri_client.layers.short_convolution import ShortConvolution
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import DecoderConfig, Positive, Scale, Strength
from colibri_kernels.common.layout import Floats1D
from colibri_kernels.ops import SILU
from colibri_kernels.ops.attention import Heads
from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError
from colibrid.formats.families.inkling2_loop_text import Schedule


class Config(DecoderConfig, kw_only=True):
    unpadded_vocab_size: Positive = 200058
    swa_num_attention_heads: Positive = 24
    d_rel: Annotated[int, Meta(gt=0, le=1024)] = 16
    rel_extent: Positive = 1024
    log_scaling_n_floor: Positive = 8192
    log_scaling_alpha: Strength = 0.1
    qk_l2_clip_threshold: Scale = 512**0.5
    rel_l2_clip_threshold: Scale = 8.0
    moe_intermediate_size: Positive = 1152
    num_experts_per_tok: Positive = 8
    route_scale: Scale = 8.0
    mlp_gate_softcap: Scale = 4.0
    mlp_up_softcap: Scale = 25.0
    final_logit_softcapping: Scale = 30.0
    max_position_embeddings: Positive = 1 << 20
    # Other names for three of those, which transformers prefers.
    intermediate_size: Positive | None = None
    routed_scaling_factor: Scale | None = None
    model_max_length: Positive | None = None

    def attention_sizes(self, schedule: Schedule, number: int) -> RelativeSizes:
        window = schedule.window_in(number)
        heads = Heads(self.swa_num_attention_heads if window else self.num_attention_heads, *schedule.kv_heads(number))
        limits = (self.qk_l2_clip_threshold, self.rel_l2_clip_threshold)
        scaling = (self.log_scaling_n_floor, self.log_scaling_alpha)
        return RelativeSizes(heads, window, window or self.rel_extent, self.d_rel, schedule.taps, *limits, *scaling)

    def mixture(self, layer: Layer) -> SparseMoe:
        scales = np.full(self.experts, self.routed_scaling_factor or self.route_scale, np.float32)
        bias = layer.vector("mlp.gate.bias", self.experts)
        router = SigmoidRouter(
            layer.matrix("mlp.gate", self.experts), self.num_experts_per_tok, bias, 1, 1, True, scales
        )
        activation = SILU._replace(gate_cap=self.mlp_gate_softcap, up_cap=self.mlp_up_softcap)
        width = self.intermediate_size or self.moe_intermediate_size
        return SparseMoe(layer, router, width, norm="mlp_norm", activation=activation)


def _queries(layer: Layer, name: str, count: int) -> list[Floats1D]:
    shape = (count, layer.dim) if count > 1 else (layer.dim,)
    return list(layer.tensor(name, *shape).reshape(count, -1))


def _message_gates(layer: Layer, loop: range, rank: int) -> list[MessageGate]:
    """A GGUF has each layer's four queries together. A checkpoint has them in two tensors for the whole loop."""
    if layer.has_tensor("message_queries"):
        queries = _queries(layer, "message_queries", 4)
    else:
        names = (f"model.middle_cycle_cross_pass_{name}" for name in ("queries", "kv_queries"))
        first = 2 * loop.index(layer.number)
        (q, mlp), (k, v) = (layer.parts.weights.tensor(x, 2 * len(loop), layer.dim)[first : first + 2] for x in names)
        queries = [q, k, v, mlp]
    gates = zip(("attn", "k", "v", "mlp"), queries, strict=True)
    return [MessageGate(layer, f"controllers.{name}", query, rank) for name, query in gates]


def _block_layer(config: Config, schedule: Schedule, layer: Layer) -> BlockLayer:
    sizes = config.attention_sizes(schedule, layer.number)
    loop = schedule.loop()
    passes = schedule.passes_of(layer.number)
    norms = ["attn_norm"] if sizes.window else [f"{x}_input_norm" for x in "qkv"]
    return BlockLayer(
        queries=_queries(layer, "attn_query", len(norms)) if layer.number else [],
        norms=[layer.norm(name) for name in norms],
        attention=RelativeAttention(layer, sizes, passes),
        after_attention=ShortConvolution(layer, "attn_sconv", layer.dim, sizes.taps, passes),
        mixture_query=layer.vector("mlp_query", layer.dim),
        mixture=config.mixture(layer),
        after_mixture=ShortConvolution(layer, "mlp_sconv", layer.dim, sizes.taps, passes),
        message_gates=_message_gates(layer, loop.layers, loop.gate_rank) if passes > 1 else [],
    )


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    schedule = parse_json(config_json, Schedule, "config.json")
    dim, depth, eps = config.hidden_size, config.num_hidden_layers, config.rms_norm_eps
    if config.unpadded_vocab_size > config.vocab_size:
        raise ColibriError("config.json has an unpadded_vocab_size above its vocab_size")
    loop = schedule.loop()
    block_size = schedule.n_layers_per_attn_res_block
    blocks = Blocks("blocks", -(-depth // block_size) + 1, dim)
    numbers = filter(parts.has_layer, range(depth))
    layers = {number: _block_layer(config, schedule, Layer(parts, number, dim, eps)) for number in numbers}
    first_norm, last_norm = (
        RmsNorm(parts.weights.vector(f"model.{x}.weight", dim), eps) for x in ("embed_norm", "norm")
    )
    final_norm = NormOfBlocks(blocks, parts.weights.vector("model.attn_res.output_query", dim), last_norm)
    decoder = causal_lm(config, parts, lambda _: (), final_norm=final_norm)
    return decoder._replace(
        embedding=decoder.embedding._replace(rows=config.unpadded_vocab_size),
        sublayers=[LoopedStack(first_norm, layers, blocks, block_size, loop.layers, loop.passes)],
        head=decoder.head and decoder.head._replace(rows=config.unpadded_vocab_size),
        context=config.model_max_length or config.max_position_embeddings,
        logit_cap=config.final_logit_softcapping,
        beside_residual=blocks.buffer,
    )
