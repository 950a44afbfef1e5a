"""Sampling parameters and the other options of one generation."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from colibri_client.generation.drafts import MAX_DRAFT_TOKENS
from colibri_client.generation.infill import InfillSampler, LineLimits
from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError
from colibrid.common.model_defaults import Fraction, Penalty, RepetitionPenalty, Stops, Temperature

MAX_LOGPROBS = 20
RANDOM_SEED = -1  # as in llama.cpp
_MODEL_MAY_SET = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "suppress_tokens"),
)


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Temperature = 0.7
    top_k: Annotated[int, Meta(ge=0)] = 40  # 0 keeps every token
    top_p: Fraction = 0.95
    min_p: Fraction = 0.0
    seed: int = msgspec.field(default_factory=lambda: secrets.randbits(63))
    stop: Stops = ()
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    repeat_last_n: Annotated[int, Meta(ge=-1, le=1 << 40)] = -1  # the tokens that it looks back at. -1 is all
    logit_bias: dict[Annotated[int, Meta(ge=0)], Annotated[float, Meta(ge=-100, le=100)]] = {}
    suppress_tokens: tuple[Annotated[int, Meta(ge=0)], ...] = ()  # which are never sampled
    logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = (
        None  # how many of the likeliest tokens to report too
    )
    grammar: str | None = None  # in Lark
    ignore_eos: bool = False
    reasoning_budget: Annotated[int, Meta(ge=0)] | None = None  # tokens, after which the reasoning is closed
    prompt_cache: bool = True
    cache_salt: str = ""  # answers share cached prompts only if they have the same one
    raw: bool = False  # the answer goes on from the prompt's own text, and nothing in it is taken for reasoning
    infill_sampler: InfillSampler | None = None
    line_limits: LineLimits | None = None
    draft: Literal["auto"] | Annotated[int, Meta(ge=0, le=MAX_DRAFT_TOKENS)] = "auto"


def model_defaults(documents: Mapping[str, str]) -> dict[str, object]:
    config = parse_json(documents.get("generation_config.json", "{}"), dict[str, object], "generation_config.json")
    if config.get("top_k") == -1:  # how llama.cpp and vLLM turn it off
        config["top_k"] = 0
    if config.get("do_sample") is False:
        config["temperature"] = 0
    return {key: config[key] for key in _MODEL_MAY_SET if config.get(key) is not None}


def _checked(values: Mapping[str, object], origin: str) -> Options:
    try:
        return msgspec.convert(values, Options, str_keys=True)
    except msgspec.ValidationError as error:
        expected, _, where = str(error).replace("`", "").partition(" - at $.")
        name = where.partition("[")[0] or "logit_bias"  # a bad key has no path
        expected = f"Expected auto, or 0 to {MAX_DRAFT_TOKENS}" if name == "draft" else expected
        raise ColibriError(f"{origin}{name} can't be {values.get(name)!r:.100}. {expected}") from error


def choose_options(defaults: Mapping[str, object], given: Mapping[str, object]) -> Options:
    """The caller's options, then the model's, then ours. None is the same as leaving one out."""
    chosen = {key: x.item() if isinstance(x, np.generic) else x for key, x in given.items() if x is not None}
    if isinstance(chosen.get("stop"), str):
        chosen["stop"] = [chosen["stop"]]
    if chosen.get("seed") == RANDOM_SEED:
        del chosen["seed"]
    _checked({key: value for key, value in defaults.items() if key not in chosen}, "generation_config.json: ")
    return _checked({**defaults, **chosen}, "")
