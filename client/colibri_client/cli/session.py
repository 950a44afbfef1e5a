"""A conversation's messages and token ids, and the model that it is with. One with a name is saved."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from colibri_client.chat import template
from colibri_client.chat.context import Context
from colibri_client.chat.messages import Message, message_of
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import Piece, Report
from colibri_client.images.files import Image
from colibri_client.images.prompts import Prompt
from colibri_client.library import conversations
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_size
from colibrid.common.terminal import say
from colibrid.ipc.launch import connect_or_start, reconnect
from colibrid.ipc.protocol import MAX_CONVERSATION_BYTES, Conversation, Turn

MAX_SAVED_IMAGE_BYTES = MAX_CONVERSATION_BYTES * 2 // 3  # In base64, they leave a ninth for the text.


def find_saved(socket: Path | None, name: str, system: str | None) -> Conversation | None:
    with connect_or_start(socket) as connection:
        saved = conversations.read(connection, name)
    if saved and system is not None and saved.messages[:1] != [Turn("system", system)]:
        raise ColibriError(
            f"the conversation {name} began with another system message. Leave out --system, or use a new name"
        )
    return saved


def read_image(path: Path) -> bytes:
    """One that can't be used is refused now, by its name."""
    image = Image.read(path)
    image.decode()
    return image.data


def _require_room_to_save(turns: list[Turn]) -> None:
    """Before there is an answer that could not be saved."""
    if sum(len(image) for turn in turns for image in turn.images) > MAX_SAVED_IMAGE_BYTES:
        limit = format_size(MAX_SAVED_IMAGE_BYTES)
        raise ColibriError(f"a named conversation may have {limit} of images. Send smaller files, or begin another")


class Session:
    """A change reaches the drive at the next `save`."""

    def __init__(self, runner: Runner, conversation: Conversation) -> None:
        self.runner = runner
        self.conversation = conversation
        self._is_unsaved = False
        _ = runner.template  # a model without one is refused before the user types

    @classmethod
    def begin(cls, runner: Runner, name: str | None, system: str | None, think: bool | None) -> "Session":
        opening = [] if system is None else [Turn("system", system)]
        if name:
            say(f"Starting the conversation {name}. Every turn is saved.")
        return cls(runner, Conversation(name or "", runner.name, template.now(), opening, think=think))

    @classmethod
    def resume(cls, runner: Runner, saved: Conversation, think: bool | None) -> "Session":
        moved = f" It was with {saved.model}, and goes on with {runner.name}." if saved.model != runner.name else ""
        say(
            f"Resuming the conversation {saved.name}: {len(saved.messages)} messages, "
            f"{len(saved.token_ids)} tokens.{moved}"
        )
        return cls(runner, replace(saved, model=runner.name, think=saved.think if think is None else think))

    @property
    def name(self) -> str:
        return self.conversation.name

    @property
    def system(self) -> str | None:
        return next((turn.content for turn in self.conversation.messages[:1] if turn.role == "system"), None)

    def last_exchange(self) -> tuple[list[Turn], list[Turn]]:
        """The messages before the user's last one, and those from it on."""
        messages = self.conversation.messages
        start = max((index for index, turn in enumerate(messages) if turn.role == "user"), default=len(messages))
        return messages[:start], messages[start:]

    def prompt_for(self, question: Turn, history: list[Turn] | None = None, context: Context | None = None) -> Prompt:
        so_far = self.conversation
        turns = [*(so_far.messages if history is None else history), question]
        self.runner.refresh_defaults()
        tokens = self.runner.encode_chat([asdict(turn) for turn in turns], so_far.think, so_far.started_at, context)
        return Prompt(self.runner.tokenizer.reuse_token_ids(tokens, so_far.token_ids), tokens.images)

    def answer(
        self,
        question: Turn,
        options: Mapping[str, object],
        report: Report,
        show: Callable[[Iterator[Piece]], object],
        history: list[Turn] | None = None,
    ) -> None:
        """`history` takes the place of the messages so far, but only once there is an answer."""
        history = self.conversation.messages if history is None else history
        if self.name and question.images:
            _require_room_to_save([*history, question])
        prompt = self.prompt_for(question, history)
        pieces = self.runner.generate(prompt, options, report)
        try:
            show(pieces)
        except KeyboardInterrupt:
            with suppress(ColibriError):  # a cluster's engine is closed while its layers are placed anew
                self.runner.count_bytes_read(report)
            raise
        finally:
            pieces.close()
            # What the user has seen of it stays in the conversation, unless it ended with the daemon.
            if report.finish_reason or (report.text and not self.runner.has_lost_daemon):
                messages = [*history, question, Turn("assistant", report.text, report.reasoning)]
                self._become(replace(self.conversation, messages=messages, token_ids=prompt + report.token_ids))

    def edit(self, **changes: Any) -> None:
        """The token ids are made anew, so that they spell nothing that has been taken back."""
        edited = replace(self.conversation, **changes)
        tokens = self._tokens_of(edited)
        if edited.model == self.conversation.model:
            tokens = self.runner.tokenizer.reuse_token_ids(tokens, edited.token_ids)
        self._become(replace(edited, token_ids=tokens))

    def _tokens_of(self, conversation: Conversation) -> list[int]:
        messages = [
            message_of(turn.role, [*map(Image, turn.images), turn.content], reasoning=turn.reasoning)
            for turn in conversation.messages
        ]
        if all(message.role == "system" for message in messages):
            return []
        defaults = self.runner.defaults
        if messages[0].role != "system" and defaults.system is not None:
            messages.insert(0, Message("system", defaults.system))
        think = defaults.think if conversation.think is None else conversation.think
        rendering = template.Rendering(think=think, time=conversation.started_at, ending="closed")
        return [*self.runner.template.encode_messages(messages, rendering)]

    def set_system(self, text: str | None) -> None:
        rest = self.conversation.messages[self.system is not None :]
        self.edit(messages=rest if text is None else [Turn("system", text), *rest])

    def clear(self) -> None:
        """Go on with only the system message. What was saved under a name is the user's to delete."""
        self.save()
        old = self.conversation
        opening = old.messages[: self.system is not None]
        self._become(Conversation("", old.model, template.now(), opening, think=old.think))

    def rename(self, name: str) -> None:
        """What was saved under the old name stays."""
        if name == self.name:
            self._become(self.conversation)
            return
        with reconnect(self.runner.socket) as connection:
            if conversations.read(connection, name):
                raise ColibriError(f"a conversation is named {name} already. `colibrid kv rm` deletes it")
        self._become(replace(self.conversation, name=name, saved_at=0))

    def _become(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self._is_unsaved = bool(self.name)

    def save(self) -> None:
        if self._is_unsaved:
            try:
                saved = conversations.save(self.runner.socket, self.conversation)
            except ColibriError as error:
                raise ColibriError(f"the last turn of {self.name} is not saved: {error}") from error
            if saved.name != self.name:
                say(f"Another chat has changed {self.name}, so this one goes on as {saved.name}.")
            self.conversation = saved
            self._is_unsaved = False
