"""From messages to a prompt, through the model's own chat template, as transformers would render it."""

import functools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

import jinja2
import msgspec

from colibri_client.chat import deepseek_template, glm_template
from colibri_client.chat.branches import TurnMarks
from colibri_client.chat.context import Context
from colibri_client.chat.efforts import NEAREST_EFFORTS, efforts_of
from colibri_client.chat.images import FindPreprocessor, place_images, text_only
from colibri_client.chat.messages import Message, Tool, message_of
from colibri_client.chat.reasoning import REASONING_MARKERS
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.chat.tools.syntax import ToolSyntax, Turn
from colibri_client.chat.turns import alternating, as_declaration, as_turns, fold_system_messages
from colibri_client.images.families import FORMATS
from colibri_client.images.files import Image
from colibri_client.images.prompts import Prompt
from colibrid.common.chat_templates import environment
from colibrid.common.errors import ColibriError

# Families differ in what their templates call it.
THINKING_SWITCHES = ("enable_thinking", "thinking")
_OUR_VARIABLES = {
    *("messages", "tools", "add_generation_prompt", "continue_final_message", "raise_exception", "strftime_now"),
    *(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")),
}
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
# Gemma's template closes the turn after text, a call and its result. This is what llama.cpp then adds.
_GEMMA_CLOSING, _GEMMA_OPENING = "<turn|>\n", "<|turn>model\n"


@dataclass
class Rendering:
    """What a caller may choose, beside the messages."""

    tools: list[Tool] = field(default_factory=list)
    think: bool | None = None  # without it the template decides
    variables: Mapping[str, Any] = field(default_factory=dict)
    time: datetime | None = None
    # Whether the prompt ends by opening the assistant's turn, within the last message, or as the messages do.
    ending: Literal["new turn", "continued", "closed"] = "new turn"


class _GivenTurn(msgspec.Struct, forbid_unknown_fields=True):
    """A key that was passed over could not be given a meaning later."""

    role: str
    content: str
    reasoning: str = ""
    images: list[Any] = []

    def message(self) -> Message:
        return message_of(self.role, [*map(Image.of, self.images), self.content], reasoning=self.reasoning)


def now() -> datetime:
    return datetime.now()


def find_sources(documents: Mapping[str, str], tokenizer: Tokenizer) -> dict[str, str]:
    """The default template, and the one for requests with tools if the model has one."""
    given = tokenizer.settings.get("chat_template")
    named: dict[Any, Any] = {"default": given}
    if isinstance(given, list):
        named = {each.get("name"): each.get("template") for each in given if isinstance(each, dict)}
    files = {name: documents[file] for name, file in _TEMPLATE_FILES.items() if documents.get(file)}
    named = files if "default" in files else named | files
    sources = {name: named[name] for name in _TEMPLATE_FILES if isinstance(named.get(name), str)}
    if tokenizer.family in deepseek_template.TEMPLATES:
        sources.setdefault("default", deepseek_template.TEMPLATES[tokenizer.family])
    return sources


def _compiled(sources: Mapping[str, str], tokenizer: Tokenizer) -> dict[str, jinja2.Template]:
    try:
        return {name: environment().from_string(source, tokenizer.named_tokens) for name, source in sources.items()}
    except jinja2.TemplateSyntaxError as error:
        raise ColibriError(
            f"line {error.lineno} of the chat template: {error.message}. "
            "`colibrid add PATH --chat-template FILE` sets another"
        ) from error


def check_templates(documents: Mapping[str, str], tokenizer: Tokenizer) -> None:
    """A model needn't have one, but those that it has must compile."""
    _compiled(find_sources(documents, tokenizer), tokenizer)


class ChatTemplate:
    def __init__(
        self, documents: Mapping[str, str], tokenizer: Tokenizer, find_preprocessor: FindPreprocessor = text_only
    ) -> None:
        self._tokenizer = tokenizer
        self._find_preprocessor = find_preprocessor
        sources = find_sources(documents, tokenizer)
        if "default" not in sources:
            if tokenizer.family != glm_template.FAMILY:
                raise ColibriError(
                    "this model has no chat template. Use `run --raw`, or `colibrid add --chat-template FILE`"
                )
            sources["default"] = glm_template.find()
        self._tools_source = sources.get("tool_use", sources["default"])
        self._efforts = efforts_of(sources["default"], tokenizer)
        compiled = _compiled(sources, tokenizer)
        self._default = compiled["default"]
        self._for_tools = compiled.get("tool_use", compiled["default"])

    @functools.cached_property
    def syntax(self) -> ToolSyntax:
        """Of its tool calls."""
        from colibri_client.chat.tools.choice import syntax_of  # slow to import, and most chats have no tools

        return syntax_of(self._tools_source, self._tokenizer.control_tokens)

    @functools.cached_property
    def turn_opener(self) -> int | None:
        """The control token that an assistant's turn begins with. In most templates every turn does."""
        return next(iter(self._controls_in(self._opening(Rendering()))), None)

    @functools.cached_property
    def turn_marks(self) -> TurnMarks:
        marks = TurnMarks(self.turn_opener, self._user_opener())
        if self.turn_opener is None and (message_format := self._tokenizer.message_format):
            # The empty reasoning that may end a prompt is not in the next one.
            return marks._replace(unsure_tokens=len(self._controls_in(message_format.no_reasoning)))
        return marks

    def _user_opener(self) -> int | None:
        """The control token that a user's turn begins with, unless the assistant's does too."""
        closed = Rendering(ending="closed")
        try:
            closing = self._controls_in(self._render_after_answer([], closed))
            between = self._controls_in(self._render_after_answer([Message("user", "Hi")], closed))
        except ColibriError:  # some templates take no conversation that ends in an answer
            return None
        return None if self.turn_opener in between else next((x for x in between if x not in closing), None)

    def _controls_in(self, text: str) -> list[int]:
        controls = set(self._tokenizer.control_tokens.values())
        return [token for token in self._tokenizer.encode_rendered(text) if token in controls]

    def encode(
        self,
        messages: Sequence[Mapping[str, object]],
        think: bool | None = None,
        time: datetime | None = None,
        context: Context | None = None,
        system: str | None = None,
    ) -> Prompt:
        """The prompt for the assistant's next turn, from messages with only a role, a content, reasoning and images.

        `system` is for messages that don't begin with a system message.
        """
        if not isinstance(think, bool | None):
            raise ColibriError(f"think must be True, False or None, not {think!r:.100}")
        try:
            turns = msgspec.convert(messages, list[_GivenTurn])
        except msgspec.ValidationError as error:
            raise ColibriError(f"bad messages: {error}") from error
        plain = [turn.message() for turn in turns]
        if system is not None and plain and plain[0].role != "system":
            plain.insert(0, Message("system", system))
        return self.encode_messages(plain, Rendering(think=think, time=time), context)

    def encode_messages(self, messages: list[Message], rendering: Rendering, context: Context | None = None) -> Prompt:
        if not messages:
            raise ColibriError("there are no messages to answer")
        if ours := sorted(rendering.variables.keys() & {*_OUR_VARIABLES, *self._tokenizer.named_tokens}):
            raise ColibriError(f"chat_template_kwargs can't replace {ours[0]}")
        if rendering.ending == "continued":
            text = self._render_continued(messages, rendering)
        else:
            text = self._render_accepted(messages, rendering)
        if rendering.ending == "new turn":
            text += self._missing_opening(text, rendering) + self._empty_reasoning(rendering)
        text, images = place_images(text, messages, self._find_preprocessor, self._tokenizer, context)
        return Prompt(self._tokenizer.with_start(self._tokenizer.encode_rendered(text, context)), images)

    def encode_after_answer(
        self, earlier: list[int], messages: list[Message], rendering: Rendering, context: Context
    ) -> Prompt:
        """A prompt whose `earlier` tokens are known, as far as the model wrote an answer."""
        if any(self._tokenizer.control_tokens.get(each.placeholder, -1) in earlier for each in FORMATS.values()):
            raise ColibriError("the earlier turns had an image, which token ids don't hold. Send them as messages")
        text = self._render_after_answer(messages, rendering) + self._empty_reasoning(rendering)
        message_format = self._tokenizer.message_format
        if message_format and earlier[-1] == self._tokenizer.control_tokens[message_format.end]:
            text = text.removeprefix(message_format.end)  # the model has closed its last message itself
        text, images = place_images(text, messages, self._find_preprocessor, self._tokenizer, context)
        return Prompt(earlier + self._tokenizer.encode_rendered(text, context), images)

    def _render_after_answer(self, messages: list[Message], rendering: Rendering) -> str:
        """What follows an answer's text."""
        mark = secrets.token_hex(16)
        text = self._render_accepted([Message("user", "Hi"), Message("assistant", mark), *messages], rendering)
        return text.rpartition(mark)[2]

    def _empty_reasoning(self, rendering: Rendering) -> str:
        """The templates of formats with messages have no switch to turn reasoning off."""
        message_format = self._tokenizer.message_format
        return message_format.no_reasoning if message_format and rendering.think is False else ""

    def _render_continued(self, messages: list[Message], rendering: Rendering) -> str:
        """Only the template knows how a turn begins. So it renders the whole turn, which is cut where the text ends."""
        last = messages[-1]
        mark = secrets.token_hex(16)
        marked = msgspec.structs.replace(last, content=f"{last.content}{mark} ")
        text, found, rest = self._render_accepted([*messages[:-1], marked], rendering).rpartition(mark)
        if not found:
            raise ColibriError("the chat template leaves out the last message's text, so it can't be continued")
        is_trimmed = not rest.startswith(" ")
        return text.rstrip() if is_trimmed else text

    def _missing_opening(self, text: str, rendering: Rendering) -> str:
        """A model can't answer after a closed turn. Some templates open a new one only after the user's."""
        if text.endswith(_GEMMA_CLOSING):
            return _GEMMA_OPENING
        if not text.rstrip().endswith(self._tokenizer.end_texts):
            return ""
        return self._opening(rendering)

    def _opening(self, rendering: Rendering) -> str:
        """The text that opens the assistant's turn."""
        greeting = [Message("user", "Hi")]
        closed = self._render(greeting, Rendering([], rendering.think, rendering.variables, ending="closed"))
        opened = self._render(greeting, Rendering([], rendering.think, rendering.variables))
        return opened.removeprefix(closed) if opened.startswith(closed) else ""

    def _render_accepted(self, messages: list[Message], rendering: Rendering) -> str:
        """The first arrangement of the messages that the template takes."""
        refusals = []
        efforts = NEAREST_EFFORTS.get(str(rendering.variables.get("reasoning_effort")), [])
        others = [replace(rendering, variables={**rendering.variables, "reasoning_effort": each}) for each in efforts]
        for arrangement in self._arrangements(messages):
            for choice in (rendering, *others):
                try:
                    return self._render(arrangement, choice)
                except ColibriError as error:
                    refusals.append(error)
        raise refusals[0]

    def _arrangements(self, messages: list[Message]) -> Iterator[list[Message]]:
        """From the messages as they are, to the form that the strictest template takes. None loses any text."""
        has_first = messages[0].role == "system"
        has_late = any(message.role == "system" for message in messages[1:])
        drops_first, drops_late = self._drops_system_messages if has_first or has_late else (False, False)
        if not (has_first and drops_first):
            if not (has_late and drops_late):
                yield messages
            folded = fold_system_messages(messages, keep_first=True)
            if has_late:
                yield folded
            joined = alternating(folded)
            if joined != folded:
                yield joined
        if has_first:
            yield alternating(fold_system_messages(messages, keep_first=False))

    @functools.cached_property
    def _drops_system_messages(self) -> tuple[bool, bool]:
        """A first one, and a later one. Some templates leave them out without a word.

        One that moves to the top counts as left out: there it would spoil the cached prefix.
        """
        system = Message("system", secrets.token_hex(8))
        user = Message("user", "Hi")
        assistant = Message("assistant", secrets.token_hex(8))

        def drops(messages: list[Message]) -> bool:
            with suppress(ColibriError):
                return system.content not in self._render(messages, Rendering()).rpartition(assistant.content)[2]
            return False

        return drops([system, user]), drops([user, assistant, system, user])

    def _render(self, messages: list[Message], rendering: Rendering) -> str:
        turns = [self._escaped_turn(turn, rendering.think is not False) for turn in as_turns(messages)]
        declarations = self._escaped([as_declaration(tool) for tool in rendering.tools])
        if declarations or any(message.calls for message in messages):
            turns = self.syntax.adapt(turns, declarations)
        variables: dict[str, Any] = {"documents": None}
        if rendering.think is not None:
            variables |= dict.fromkeys(THINKING_SWITCHES, rendering.think)
        variables |= self._escaped(dict(rendering.variables))
        if (effort := self._efforts.choose(variables.get("reasoning_effort"), rendering.think)) is not None:
            variables["reasoning_effort"] = effort
        message_format = self._tokenizer.message_format
        model_opens_turn = message_format is not None and message_format.model_opens_turn
        template = self._for_tools if declarations else self._default
        try:
            return template.render(
                variables,
                messages=turns,
                tools=declarations or None,
                add_generation_prompt=rendering.ending == "new turn" and not model_opens_turn,
                strftime_now=(rendering.time or now()).strftime,
            )
        except Exception as error:  # a template is a program, and can fail like any other
            raise ColibriError(f"the chat template refused these messages: {error}") from error

    def _escaped_turn(self, turn: Turn, may_reason: bool) -> Turn:
        """Reasoning that begins an assistant's text keeps its markers, so that the template can find it."""
        escaped: Turn = self._escaped(turn)
        for opening, closing, _ in REASONING_MARKERS if turn["role"] == "assistant" else ():
            if opening not in self._tokenizer.control_tokens:
                continue
            start = ""
            rest = turn["content"]
            if rest.lstrip().startswith(opening):
                space, _, rest = rest.partition(opening)
                start = space + opening
            reasoning, end, answer = rest.partition(closing)
            # Where a template opens the reasoning, the model writes only the closing marker. But text may quote one.
            is_quoted = opening in reasoning or reasoning.endswith((" ", "`", '"', "'"))
            if (start and (end or may_reason)) or (end and not is_quoted):
                escaped["content"] = start + self._escaped(reasoning) + end + self._escaped(answer)
        return escaped

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._escaped(each) for each in value]
        return self._tokenizer.escape_controls(value) if isinstance(value, str) else value
