"""The decoder that every family fills in: embeddings, layers of two sublayers, a norm and a head."""

import logging
from collections.abc import Callable, Sequence

from colibri_client.layers.decoder import Decoder
from colibri_client.layers.mtp import Mtp, has_mtp
from colibri_client.layers.norm import InputNorm, RmsNorm
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.models.common.config import DecoderConfig
from colibri_kernels.ops import Weight
from colibrid.common.errors import ColibriError

log = logging.getLogger(__name__)


def _plain_mtp(layer: Layer, sublayers: list[Sublayer]) -> Mtp:
    return Mtp(layer, sublayers, layer.norm("hnorm"), layer.norm("shared_head.norm"))


def causal_lm(
    config: DecoderConfig,
    parts: Parts,
    sublayers_of: Callable[[Layer], Sequence[Sublayer]],
    norm_offset: float = 0.0,
    final_norm: InputNorm | None = None,
    mtp_of: Callable[[Layer, list[Sublayer]], Mtp] = _plain_mtp,
) -> Decoder:
    """`sublayers_of` is given each layer in order, and then the MTP layer if there is one. A stage has only its own."""
    weights = parts.weights
    dim = config.hidden_size
    eps = config.rms_norm_eps
    depth = config.num_hidden_layers
    layers = [Layer(parts, number, dim, eps, norm_offset) for number in range(depth) if parts.has_layer(number)]
    mtp_layer = Layer(parts, depth, dim, eps, norm_offset)
    sublayers = [sublayer for layer in layers for sublayer in sublayers_of(layer)]
    mtp = None
    if parts.has_layer(depth) and has_mtp(mtp_layer):
        try:
            mtp = mtp_of(mtp_layer, [*sublayers_of(mtp_layer)])
        except ColibriError as error:
            log.warning("Warning: the MTP head will not draft tokens: %s", error)
        parts.moe_layers.pop(mtp_layer.number, None)  # it doesn't follow the last layer in any pass
    embedding = Weight("in another stage", 0, config.vocab_size, dim)
    head = None
    if parts.has_layer(depth):
        embedding = weights.matrix("model.embed_tokens.weight", config.vocab_size, dim)
    if parts.has_layer(depth) and parts.task == "generation":
        is_tied = config.tie_word_embeddings and "lm_head.weight" not in weights
        head = embedding if is_tied else weights.matrix("lm_head.weight", config.vocab_size, dim)
    norm = final_norm or RmsNorm(weights.vector("model.norm.weight", dim), eps).plus(norm_offset)
    return Decoder(
        embedding,
        sublayers,
        norm,
        head,
        config.max_position_embeddings,
        mtp,
        lookups=tuple(parts.lookups),
        stage=parts.stage,
    )
