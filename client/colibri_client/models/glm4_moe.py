"""Z.ai's GLM-4.5 to 4.7: DeepSeek's mixture, under grouped-query attention that has biases and rotates half a head."""

from colibri_client.layers.attention import Attention, query_key_norms
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.parts import Layer, Parts, Sublayer
from colibri_client.models.common.causal_lm import causal_lm
from colibri_client.models.common.config import Fraction, Positive, Scale
from colibri_client.models.common.deepseek import SigmoidConfig
from colibrid.common.documents import parse_json


class Config(SigmoidConfig, kw_only=True):
    attention_bias: bool = False
    use_qk_norm: bool = False
    num_key_value_heads: Positive | None = 8
    partial_rotary_factor: Fraction | None = 0.5
    routed_scaling_factor: Scale = 1.0
    max_position_embeddings: Positive = 131072
    rms_norm_eps: Scale = 1e-5


def build(config_json: str, parts: Parts) -> Decoder:
    config = parse_json(config_json, Config, "config.json")
    heads = config.heads()

    def sublayers(layer: Layer) -> tuple[Sublayer, Sublayer]:
        norms = query_key_norms(layer, heads.dim, heads.dim) if config.use_qk_norm else None
        attention = Attention(layer, heads, config.rope(), norms=norms, has_bias=config.attention_bias)
        return attention, config.feed_forward(layer)

    return causal_lm(config, parts, sublayers)
