"""A chat's messages and token ids. With a name, every turn of it is saved."""

from pathlib import Path

from msgspec.structs import asdict, replace

from colibri_client.chat import template
from colibri_client.engine.runner import Runner
from colibri_client.library import conversations
from colibrid.common.errors import ColibriError
from colibrid.common.terminal import say
from colibrid.ipc.launch import connect_or_start
from colibrid.ipc.protocol import Conversation, Turn


def find_saved(socket: Path | None, name: str, system: str | None) -> Conversation | None:
    with connect_or_start(socket) as connection:
        saved = conversations.read(connection, name)
    if saved and system is not None and saved.messages[:1] != [Turn("system", system)]:
        raise ColibriError(
            f"the conversation {name} began with another system message. Leave out --system, or use a new name"
        )
    return saved


class Session:
    def __init__(self, runner: Runner, conversation: Conversation) -> None:
        self._runner = runner
        self._conversation = conversation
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

    def clear(self) -> None:
        """Go on with only the system message. What was saved under a name is the user's to delete."""
        self.save()
        old = self._conversation
        opening = [turn for turn in old.messages[:1] if turn.role == "system"]
        self._conversation = Conversation("", old.model, template.now(), opening, think=old.think)
        say(
            f"Started a new conversation, which is not saved. {old.name} stays as it was."
            if old.name
            else "Started a new conversation."
        )

    @property
    def name(self) -> str:
        return self._conversation.name

    def prompt_for(self, line: str) -> list[int]:
        so_far = self._conversation
        messages = [asdict(turn) for turn in (*so_far.messages, Turn("user", line))]
        self._runner.refresh_defaults()
        tokens = self._runner.encode_chat(messages, so_far.think, so_far.started_at)
        return self._runner.tokenizer.reuse_token_ids(tokens, so_far.token_ids)

    def add_turn(self, line: str, answer: str, reasoning: str, token_ids: list[int]) -> None:
        messages = [*self._conversation.messages, Turn("user", line), Turn("assistant", answer, reasoning)]
        self._conversation = replace(self._conversation, messages=messages, token_ids=token_ids)
        self._is_unsaved = bool(self.name)
        try:
            self.save()
        except ColibriError as error:
            say(f"Warning: {error}. Saving is tried again after the next answer, and when you leave.")

    def save(self) -> None:
        if self._is_unsaved:
            try:
                saved = conversations.save(self._runner.socket, self._conversation)
            except ColibriError as error:
                raise ColibriError(f"the last turn of {self.name} is not saved: {error}") from error
            if saved.name != self.name:
                say(f"Another chat has added to {self.name}, so this one goes on as {saved.name}.")
            self._conversation = saved
            self._is_unsaved = False
