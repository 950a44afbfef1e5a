"""The parts of config.json that families share, as older and current transformers write them.

An option that would change the maths is refused unless we implement it.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from colibri_client.layers.attention import Rope
from colibri_kernels.ops import Heads
from colibrid.errors import ColibriError

Positive = Annotated[int, Meta(gt=0, le=1 << 31)]
Scale = Annotated[float, Meta(gt=0)]


class RopeParameters(Struct):
    rope_type: str = "default"
    type: str = "default"
    rope_theta: Scale | None = None
    partial_rotary_factor: float = 1.0


class DecoderConfig(Struct):
    vocab_size: Positive
    hidden_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    num_key_value_heads: Positive | None = None
    head_dim: Positive | None = None
    max_position_embeddings: Positive = 2048
    rms_norm_eps: Scale = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    rope_theta: Scale = 10000.0
    rope_scaling: RopeParameters | None = None
    rope_parameters: RopeParameters | None = None

    def heads(self) -> Heads:
        if self.attention_bias:
            raise ColibriError("config.json sets attention_bias, which is not supported")
        queries = self.num_attention_heads
        return Heads(queries, self.num_key_value_heads or queries, self.head_dim or self.hidden_size // queries)

    def rope(self) -> Rope:
        given = self.rope_scaling or self.rope_parameters or RopeParameters()
        if kinds := {given.rope_type, given.type} - {"default"}:
            raise ColibriError(f"config.json sets rope_type to {kinds.pop()}, which is not supported")
        if given.partial_rotary_factor != 1:
            raise ColibriError("config.json sets partial_rotary_factor, which is not supported")
        return Rope(self.heads().dim, given.rope_theta or self.rope_theta)


class MixtureConfig(DecoderConfig):
    # Which of the two a config has depends on the family, and on the version of transformers that wrote it.
    num_experts: Positive | None = None
    num_local_experts: Positive | None = None
    num_experts_per_tok: Positive = 2

    @property
    def experts(self) -> int:
        """The daemon has refused a config with neither."""
        return self.num_local_experts or self.num_experts or 0
