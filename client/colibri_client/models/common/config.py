"""The parts of config.json that families share, as older and current transformers write them."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from colibri_client.layers.rope import Llama3Scaling, Rope, Yarn
from colibri_kernels.common.layout import MAX_HEAD_DIM, MAX_STREAMS
from colibri_kernels.ops.attention import Heads
from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError

Positive = Annotated[int, Meta(gt=0, le=1 << 31)]
Scale = Annotated[float, Meta(gt=0)]
Strength = Annotated[float, Meta(ge=0)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
StreamCount = Annotated[int, Meta(ge=2, le=MAX_STREAMS)]
Iterations = Annotated[int, Meta(ge=1, le=1000)]


def text_config_of(config_json: str) -> str:
    """The text model's part of a multimodal model's config."""
    whole = parse_json(config_json, dict[str, Any], "config.json")
    nested = whole.get("text_config")
    tied = {"tie_word_embeddings": True} if whole.get("tie_word_embeddings") else {}
    return msgspec.json.encode(nested | tied if isinstance(nested, dict) else whole).decode()


class RopeParameters(Struct):
    rope_type: str | None = None
    type: str | None = None
    rope_theta: Annotated[float, Meta(gt=1)] | None = None
    partial_rotary_factor: Fraction | None = None
    factor: Scale | None = None
    original_max_position_embeddings: Positive | None = None
    attention_factor: Scale | None = None
    beta_fast: Scale | None = None
    beta_slow: Scale | None = None
    mscale: Strength | None = None
    mscale_all_dim: Strength | None = None
    truncate: bool = True
    low_freq_factor: Scale | None = None
    high_freq_factor: Scale | None = None
    mrope_section: Annotated[list[int], Meta(min_length=3)] | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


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
    # Which of these a config has depends on the family, and on the version of transformers that wrote it.
    num_experts: Positive | None = None
    num_local_experts: Positive | None = None
    n_routed_experts: Positive | None = None

    @property
    def experts(self) -> int:
        """The daemon has refused an MoE family's config with none."""
        return self.num_local_experts or self.num_experts or self.n_routed_experts or 0

    def heads(self) -> Heads:
        queries = self.num_attention_heads
        return Heads(queries, self.num_key_value_heads or queries, self.head_dim or self.hidden_size // queries)


class RopeConfig(DecoderConfig):
    """For a family whose layers all have the same RoPE."""

    partial_rotary_factor: Fraction | None = None
    rope_theta: Annotated[float, Meta(gt=1)] = 10000.0
    rope_scaling: RopeParameters | None = None
    rope_parameters: RopeParameters | None = None
    # llama.cpp interleaves the rows of some families' query and key matrices. No checkpoint does.
    has_interleaved_rows: bool = False

    @property
    def _rope(self) -> RopeParameters:
        if self.rope_scaling and self.rope_scaling != RopeParameters():  # an empty one says nothing
            return self.rope_scaling
        return self.rope_parameters or RopeParameters()

    @property
    def rotary_fraction(self) -> float | None:
        return self._rope.partial_rotary_factor or self.partial_rotary_factor

    def _yarn(self) -> Yarn | None:
        given = self._rope
        if given.kind != "yarn":
            return None
        trained = given.original_max_position_embeddings or self.max_position_embeddings
        factor = given.factor or self.max_position_embeddings / trained
        return Yarn(factor, trained, given.beta_fast or 32, given.beta_slow or 1, given.truncate)

    def _llama3(self) -> Llama3Scaling | None:
        given = self._rope
        if given.kind != "llama3":
            return None
        low, high = given.low_freq_factor, given.high_freq_factor
        if not (given.factor and low and high and low < high):
            raise ColibriError(
                "config.json's llama3 RoPE needs a factor, and a low_freq_factor below its high_freq_factor"
            )
        return Llama3Scaling(
            given.factor, given.original_max_position_embeddings or self.max_position_embeddings, low, high
        )

    def _linear_divisors(self, dim: int) -> tuple[float, ...]:
        given = self._rope
        if given.kind != "linear":
            return ()
        if not given.factor:
            raise ColibriError("config.json's linear RoPE needs a factor")
        return (given.factor,) * (min(dim, MAX_HEAD_DIM) // 2)  # Attention refuses a larger head.

    def rope(self, dim: int | None = None) -> Rope:
        given = self._rope
        yarn = self._yarn()
        gain = 1.0
        dim = dim or int(self.heads().dim * (self.rotary_fraction or 1))
        if yarn and given.mscale and given.mscale_all_dim:
            gain = given.attention_factor or _yarn_gain(yarn.factor, given.mscale) / self.score_gain() ** 0.5
        elif yarn:
            gain = given.attention_factor or _yarn_gain(yarn.factor, 1)
        # An older kind of YaRN block may have been added to a current config.
        theta = given.rope_theta or (self.rope_parameters or given).rope_theta or self.rope_theta
        return Rope(dim, theta, gain, yarn, divisors=self._linear_divisors(dim), llama3=self._llama3())

    def score_gain(self) -> float:
        """What YaRN adds to the scale of latent attention."""
        yarn = self._yarn()
        return _yarn_gain(yarn.factor, self._rope.mscale_all_dim or 0) ** 2 if yarn else 1.0


class MixtureConfig(RopeConfig):
    num_experts_per_tok: Positive = 2
