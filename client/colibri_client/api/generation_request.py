"""The one kind of request that every protocol's is turned into, and the interface for writing responses."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from colibri_client.api.errors import ApiError
from colibri_client.chat.context import Context
from colibri_client.chat.infill import Infill
from colibri_client.chat.messages import Message, Part, Toolset
from colibri_client.chat.template import Rendering
from colibri_client.chat.tools.choice import declared_tools
from colibri_client.engine.generation import Generation
from colibri_client.engine.runner import Runner
from colibri_client.generation.options import RANDOM_SEED
from colibri_client.generation.report import FullPiece, Report
from colibri_client.images.files import Image
from colibrid.common.errors import ColibriError

Json = dict[str, Any]


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


class Defaults(NamedTuple):
    """The server's flags, for what a request leaves out."""

    system: str | None
    think: bool | None
    options: Mapping[str, object]


class Choice(NamedTuple):
    """One of a request's answers. Its report fills as it is generated."""

    prompt: list[int]
    report: Report


@dataclass
class GenerationRequest:
    options: dict[str, object]
    messages: list[Message] = field(default_factory=list)
    toolset: Toolset | None = None
    rendering: Rendering = field(default_factory=Rendering)
    raw_prompt: str | list[int] | Infill | None = None  # in place of messages
    adds_start: bool = True  # to a raw prompt's text
    earlier_tokens: list[int] = field(default_factory=list)  # of turns before the messages, up to an answer's end
    sample: int = 0  # which of several answers to the same prompt this is

    def __post_init__(self) -> None:
        if self.rendering.ending != "continued":
            return
        if not self.messages or self.messages[-1].calls:
            raise ColibriError("only a message that ends in text can be continued")
        if self.options.get("grammar") or (self.toolset and self.toolset.choice == "required"):
            raise ColibriError("an answer that is held to a format can't be begun. Leave out the last message")
        self.options |= {"raw": True, "grammar": ""}

    def prompt(self, runner: Runner, defaults: Defaults, context: Context) -> list[int]:
        if isinstance(self.raw_prompt, str):
            return runner.tokenizer.encode_raw(self.raw_prompt, context, self.adds_start)
        if isinstance(self.raw_prompt, Infill):
            return self.raw_prompt.prompt(runner.tokenizer, context)
        if self.raw_prompt is not None:
            return self.raw_prompt
        # Most templates take one system message, at the start.
        count = next((index for index, each in enumerate(self.messages) if each.role != "system"), len(self.messages))
        system = "\n\n".join(each.content for each in self.messages[:count]) if count else None
        system = first_given(system, defaults.system, runner.defaults.system)
        opening = [Message("system", system)] if system is not None and self.messages else []
        rendering = replace(
            self.rendering,
            tools=declared_tools(runner.template.syntax, self.toolset) if self.toolset else [],
            think=first_given(self.rendering.think, defaults.think, runner.defaults.think),
        )
        if self.earlier_tokens:
            return runner.template.encode_after_answer(self.earlier_tokens, self.messages[count:], rendering, context)
        return runner.template.encode_messages(opening + self.messages[count:], rendering, context)

    def new_generation(self, runner: Runner, defaults: Defaults, caller: str, choice: Choice) -> Generation:
        """`caller` stands for the request's API key. No salt lets one caller find another's cached prompts."""
        options = {**defaults.options, **{key: value for key, value in self.options.items() if value is not None}}
        if caller or options.get("cache_salt"):
            options["cache_salt"] = f"{caller}:{options.get('cache_salt', '')}"
        seed = first_given(options.get("seed"), runner.defaults.seed)
        if seed not in (None, RANDOM_SEED):
            options["seed"] = seed + self.sample
        return runner.new_generation(choice.prompt, options, choice.report, self.toolset)


def choices_for(requests: list[GenerationRequest], runner: Runner, defaults: Defaults) -> list[Choice]:
    """Each prompt is rendered and checked once, however many answers it gets."""
    choices: list[Choice] = []
    for request in requests:
        prompt = choices[-1].prompt if request.sample else request.prompt(runner, defaults, runner.context)
        runner.context.require_fit(len(prompt))
        choices.append(Choice(prompt, Report()))
    return choices


def require_whole_calls(piece: FullPiece) -> None:
    """For a stream that sends arguments as they come. Some clients would run what there is of a broken call.

    A call that the token limit cuts off is no error: each protocol has a stop reason for that.
    """
    for delta in piece.call_deltas:
        if delta.ending == "incomplete" and piece.finish_reason != "length":
            raise ApiError(500, f"the model began a call of {delta.name!r:.100}, and wrote it wrongly. Try again")


def checked_toolset(toolset: Toolset) -> Toolset | None:
    names = [tool.name for tool in toolset.tools]
    if toolset.only not in (None, *names):
        raise ColibriError(f"tool_choice names {toolset.only!r:.100}, which is not among the tools")
    if toolset.choice == "required" and not names:
        raise ColibriError("tool_choice demands a call, and there are no tools")
    if len(set(names)) < len(names):
        raise ColibriError(f"two tools are named {max(names, key=names.count)!r:.100}")
    return toolset if names else None


def unsupported_content(kind: str) -> ColibriError:
    return ColibriError(f"content of type {kind!r:.100} can't be used: only text and images are supported")


def image_part(data: object, is_result: bool) -> Part:
    """From base64 or a data URL. In a tool's result, one that can't be used becomes a note, as `left_out` explains."""
    try:
        if not isinstance(data, str):
            raise ColibriError("an image must be sent as base64 data. No URL is fetched, and no file's id looked up")
        return Image.from_base64(data)
    except ColibriError as error:
        if not is_result:
            raise
        return f"[An image was left out: {error}.]"


def left_out(block: Json) -> str:
    """For other content of a tool's result. An agent sends it with every turn, so an error would end its run."""
    kind = str(block.get("type"))[:40]
    if kind == "tool_reference":
        return f"[The tool {block.get('tool_name')!s:.200} is available.]"
    return f"[Content of type {kind} was left out: this model can't read it.]"


class ResponseWriter(ABC):
    """The answer to one request, in a protocol's shapes. Only OpenAI's completions have more than one choice."""

    @abstractmethod
    def events(self, choice: int, piece: FullPiece) -> Iterator[Json]:
        """For a stream."""

    @abstractmethod
    def whole(self, answers: list[list[FullPiece]]) -> Json:
        """From the pieces of each choice."""

    def keep_alive(self, silent_seconds: float) -> Iterator[Json]:
        """Events that add nothing to a stream, for clients that don't count pings as progress."""
        return iter(())

    def failure(self, event: Json) -> Iterator[Json]:
        """The last events of a stream that has failed, from the one that says why."""
        yield event
