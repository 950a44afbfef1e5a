"""The decoder that most families share: attention and a mixture in every layer, each behind an RMS norm."""

from collections.abc import Callable

from colibri_client.layers.decoder import Block, Decoder
from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Parts
from colibri_client.models.config import DecoderConfig


def llama_shape(
    config: DecoderConfig, parts: Parts, layer_blocks: Callable[[int, str], tuple[Block, Block]]
) -> Decoder:
    """`layer_blocks` is given each layer's index and the prefix of its tensors."""
    weights, dim = parts.weights, config.hidden_size

    def norm(name: str) -> RmsNorm:
        return RmsNorm(weights.vector(f"{name}.weight", dim), config.rms_norm_eps)

    blocks: list[tuple[RmsNorm, Block]] = []
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        attention, mixture = layer_blocks(index, layer)
        blocks += [(norm(f"{layer}.input_layernorm"), attention), (norm(f"{layer}.post_attention_layernorm"), mixture)]
    embedding = weights.matrix("model.embed_tokens.weight", config.vocab_size, dim)
    is_tied = config.tie_word_embeddings and "lm_head.weight" not in weights
    head = embedding if is_tied else weights.matrix("lm_head.weight", config.vocab_size, dim)
    return Decoder(embedding, blocks, norm("model.norm"), head, config.max_position_embeddings)
