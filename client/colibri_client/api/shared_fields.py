"""The fields that requests have in every protocol: those of OpenAI and Anthropic, and other servers' common extras."""

import sys
from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta, Struct, field

from colibri_client.api.bodies import convert, parse_fields
from colibri_client.api.constraint_fields import ConstraintFields
from colibri_client.api.generation_request import Choice, GenerationRequest, Json, ResponseWriter, first_given
from colibri_client.api.unsupported_fields import IdleValues, check_other_fields
from colibri_client.chat.template import THINKING_SWITCHES, Rendering
from colibri_client.engine.runner import Runner


class Body(ConstraintFields, kw_only=True):
    """A request, as its protocol spells it."""

    unsupported: ClassVar[IdleValues] = {}  # on this route, beside those that none supports

    model: str = ""
    stream: bool = False
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_new_tokens: int | None = None
    max_output_tokens: int | None = None
    n_predict: int | None = None
    num_predict: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_sequences: list[str] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    logit_bias: dict[str, float] | list[tuple[int, float]] | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""

    @classmethod
    def normalised(cls, fields: Json) -> Json:
        """For a protocol that arranges our fields in its own way."""
        return fields

    def options(self) -> dict[str, object]:
        """None for what the request leaves out."""
        others = (self.max_new_tokens, self.max_output_tokens, self.n_predict, self.num_predict)
        max_tokens = first_given(self.max_completion_tokens, self.max_tokens, *others)
        stops = first_given([self.stop] if isinstance(self.stop, str) else self.stop, self.stop_sequences)
        if stops is not None:
            stops = list(dict.fromkeys(filter(None, stops + (self.stop_sequences or []))))
        same = ("temperature", "top_p", "min_p", "seed", "frequency_penalty", "presence_penalty", "ignore_eos")
        return {name: getattr(self, name) for name in same} | {
            "max_tokens": sys.maxsize if max_tokens == -1 else max_tokens,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "stop": stops,
            "repetition_penalty": first_given(self.repetition_penalty, self.repeat_penalty),
            "repeat_last_n": self.repeat_last_n,
            "logit_bias": dict(self.logit_bias) if self.logit_bias else None,
            "grammar": self.constraint(),
            "prompt_cache": self.cache_prompt,
            "cache_salt": self.cache_salt,
        }

    def idle_seconds(self) -> float | None:
        """How long the model should stay loaded afterwards, if the request says."""
        return None

    def to_requests(self) -> list[GenerationRequest]:
        """One for each choice."""
        raise NotImplementedError

    def writer(self, runner: Runner, choices: list[Choice]) -> ResponseWriter:
        raise NotImplementedError


class _Thinking(Struct):
    """Anthropic's, which DeepSeek and Z.ai take in OpenAI's protocol too."""

    type: str = "disabled"
    budget_tokens: int | None = None
    clear_thinking: bool | None = None


class _Reasoning(Struct):
    """OpenAI's Responses API has the effort, and OpenRouter adds the rest."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None


class ConversationBody(Body, kw_only=True):
    """A request whose prompt comes from the chat template."""

    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    documents: list[dict[str, Any]] | None = None
    enable_thinking: bool | None = None
    think: bool | str | None = None  # ollama's, which may be an effort
    thinking: _Thinking | bool | None = None
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    reasoning_budget_tokens: int | None = None
    thinking_budget: int | None = None
    thinking_budget_tokens: int | None = None
    thinking_token_budget: int | None = None

    def _thinking(self) -> _Thinking:
        if isinstance(self.thinking, bool):
            return _Thinking("enabled" if self.thinking else "disabled")
        return self.thinking or _Thinking()

    def _effort(self) -> str | None:
        from_think = self.think if isinstance(self.think, str) else None
        return self.reasoning_effort or self.reasoning.effort or from_think

    def _budget(self) -> int | None:
        budget = first_given(
            *(self._thinking().budget_tokens, self.reasoning.max_tokens),
            *(self.reasoning_budget, self.reasoning_budget_tokens),
            *(self.thinking_budget, self.thinking_budget_tokens, self.thinking_token_budget),
        )
        return None if budget is None or budget < 0 else int(budget)

    def _think(self) -> bool | None:
        """A switch beats an effort, which only implies one."""
        switches = [
            *(self.chat_template_kwargs.get(name) for name in THINKING_SWITCHES),
            self.enable_thinking,
            self.think,
            None if self.thinking is None else self._thinking().type != "disabled",
            self.reasoning.enabled,
            self._effort() and self._effort() != "none",
        ]
        return next((switch for switch in switches if isinstance(switch, bool)), None)

    def options(self) -> dict[str, object]:
        return super().options() | {"reasoning_budget": self._budget()}

    def rendering(self) -> Rendering:
        variables = {
            "reasoning_effort": self._effort() or (self.output_config and self.output_config.effort),
            "clear_thinking": self._thinking().clear_thinking,
            "documents": self.documents,
            **self.chat_template_kwargs,
        }
        given = {name: value for name, value in variables.items() if value is not None}
        return Rendering(think=self._think(), variables=given)


B = TypeVar("B", bound=Body)


def parse_request(text: bytes, kind: type[B]) -> B:
    fields = kind.normalised(parse_fields(text))
    check_other_fields(fields, kind.__struct_fields__, kind.unsupported)
    return convert(fields, kind, "the request")
