"""The text model of Z.ai's GLM-5.3-Flash: Kimi Delta Attention among layers of GLM-5's, over V4's residual streams."""

from typing import Annotated, Literal

from msgspec import Meta

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.indexer import PooledIndexer, pooled_selection
from colibri_client.layers.kimi_delta import KimiDeltaAttention
from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.layers.sinkhorn_streams import MeanOfStreams, SinkhornStreams, hyper_connected
from colibri_client.models import glm_moe_dsa
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import Iterations, Positive, Scale, StreamCount
from colibri_kernels.ops import SILU
from colibri_kernels.ops.attention import Heads
from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError
from colibrid.formats.families.glm5_next_text import Schedule


class Config(glm_moe_dsa.Config, kw_only=True):
    head_dim: Annotated[int, Meta(ge=0)] | None = None  # transformers writes 0
    qk_rope_head_dim: Literal[0] = 0
    swiglu_limit: Scale = 10.0
    hc_mult: StreamCount = 4
    hc_sinkhorn_iters: Iterations = 20
    hc_eps: Scale = 1e-6
    max_position_embeddings: Positive = 1 << 20


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    schedule = parse_json(config_json, Schedule, "config.json")
    streams = SinkhornStreams(config.hc_mult, config.hidden_size, config.hc_sinkhorn_iters, config.hc_eps)
    activation = SILU._replace(limit=config.swiglu_limit)
    indexed = {*config.indexed_layers(), config.num_hidden_layers}
    latent_layers = [number for number in range(config.num_hidden_layers) if not schedule.is_linear(number)]
    if latent_layers and latent_layers[0] not in indexed:
        raise ColibriError("config.json must give the first layer of latent attention a full indexer")

    def attention(layer: Layer) -> Sublayer:
        if schedule.is_linear(layer.number):
            return KimiDeltaAttention(layer, *schedule.linear_attention())
        sizes = (config.index_topk, schedule.index_kpool)
        if layer.number not in indexed:
            return config.attention(layer, pooled_selection(*sizes))
        heads = Heads(config.index_n_heads, 1, config.index_head_dim)
        return config.attention(layer, PooledIndexer(layer, heads, config.q_lora_rank, *sizes))

    def feed_forward(layer: Layer) -> Sublayer:
        return config.feed_forward(layer, activation)

    def sublayers_of(layer: Layer) -> list[Sublayer]:
        if layer.number == config.num_hidden_layers:  # The MTP head has a plain residual.
            return [attention(layer), feed_forward(layer)]
        return hyper_connected(layer, streams, attention, feed_forward)

    norm = RmsNorm(parts.weights.vector("model.norm.weight", streams.dim), config.rms_norm_eps)
    decoder = causal_lm(config, parts, sublayers_of, final_norm=MeanOfStreams(streams, norm))
    return decoder._replace(streams=streams.number)
