"""What every protocol's request comes to, and what its replies are made from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from colibri_client.generation.answer import Answer
from colibri_client.generation.messages import Message, Toolset
from colibri_client.generation.report import FullPiece, Report
from colibri_client.generation.tools.choice import declared
from colibri_client.runner import Runner
from colibrid.errors import ColibriError

Json = dict[str, Any]


class Defaults(NamedTuple):
    """The server's flags, for what a request leaves out."""

    system: str | None
    think: bool | None
    options: Mapping[str, object]


@dataclass
class Question:
    options: dict[str, object]
    messages: list[Message] = field(default_factory=list)
    toolset: Toolset | None = None
    think: bool | None = None
    begun: str = ""  # the start of the answer
    raw_prompt: str | list[int] | None = None  # in place of messages

    def prompt(self, runner: Runner, defaults: Defaults) -> list[int]:
        if self.raw_prompt is not None:
            return runner.tokenizer.encode_raw(self.raw_prompt) if isinstance(self.raw_prompt, str) else self.raw_prompt
        # Most templates take one system message, at the start.
        count = next((index for index, each in enumerate(self.messages) if each.role != "system"), len(self.messages))
        system = "\n\n".join(each.content for each in self.messages[:count]) if count else defaults.system
        opening = [Message("system", system)] if system is not None and self.messages else []
        return runner.template.encode_with_tools(
            opening + self.messages[count:],
            declared(runner.template.syntax, self.toolset) if self.toolset else [],
            defaults.think if self.think is None else self.think,
            begun=self.begun,
        )

    def answer(self, runner: Runner, defaults: Defaults) -> Answer:
        options = {**defaults.options, **{key: value for key, value in self.options.items() if value is not None}}
        return runner.answer(self.prompt(runner, defaults), options, Report(), self.toolset)


def checked_toolset(toolset: Toolset) -> Toolset | None:
    names = [tool.name for tool in toolset.tools]
    if toolset.only not in (None, *names):
        raise ColibriError(f"tool_choice names {toolset.only!r:.100}, which is not among the tools")
    if toolset.choice == "required" and not names:
        raise ColibriError("tool_choice demands a call, and there are no tools")
    if len(set(names)) < len(names):
        raise ColibriError(f"two tools are named {max(names, key=names.count)!r:.100}")
    return toolset if names else None


def text_only(kind: str) -> ColibriError:
    return ColibriError(f"content of type {kind!r:.100} can't be used: the model is text-only")


class Writer(ABC):
    """One answer, in a protocol's shapes."""

    @abstractmethod
    def events(self, piece: FullPiece) -> Iterator[Json]:
        """For a stream."""

    @abstractmethod
    def whole(self, pieces: list[FullPiece]) -> Json: ...


class Body(msgspec.Struct, kw_only=True):
    """A request, as its protocol spells it."""

    model: str = ""
    stream: bool = False

    def question(self) -> Question:
        raise NotImplementedError

    def writer(self, runner: Runner, report: Report) -> Writer:
        raise NotImplementedError
