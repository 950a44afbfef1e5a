"""IBM's Granite 3 MoE: a Llama shape with four multipliers, and a softmax over the chosen experts alone."""

from colibri_client.layers.attention import Attention
from colibri_client.layers.decoder import Block, Decoder
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.norm import RmsNorm
from colibri_client.layers.parts import Parts
from colibri_client.models.config import DecoderConfig, Positive, Scale
from colibrid.documents import parse_json


class Config(DecoderConfig, kw_only=True):
    intermediate_size: Positive
    num_local_experts: Positive
    num_experts_per_tok: Positive = 2
    attention_multiplier: Scale = 1.0
    embedding_multiplier: Scale = 1.0
    residual_multiplier: Scale = 1.0
    logits_scaling: Scale = 1.0


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    weights, dim = parts.weights, config.hidden_size

    def norm(name: str) -> RmsNorm:
        return RmsNorm(weights.vector(f"{name}.weight", dim), config.rms_norm_eps)

    blocks: list[tuple[RmsNorm, Block]] = []
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        attention = Attention(
            parts, f"{layer}.self_attn", dim, config.heads(), config.rope(), config.attention_multiplier
        )
        router = weights.matrix(f"{layer}.block_sparse_moe.router.layer.weight", config.num_local_experts, dim)
        moe = SparseMoe(parts, index, router, config.num_experts_per_tok, config.intermediate_size)
        blocks += [(norm(f"{layer}.input_layernorm"), attention), (norm(f"{layer}.post_attention_layernorm"), moe)]

    embedding = weights.matrix("model.embed_tokens.weight", config.vocab_size, dim)
    is_tied = config.tie_word_embeddings and "lm_head.weight" not in weights
    return Decoder(
        embedding,
        blocks,
        norm("model.norm"),
        head=embedding if is_tied else weights.matrix("lm_head.weight", config.vocab_size, dim),
        context=config.max_position_embeddings,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_divisor=config.logits_scaling,
    )
