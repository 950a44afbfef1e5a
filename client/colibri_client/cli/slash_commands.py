"""The chat's commands. What they print is no answer, so it goes to stderr."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from colibri_client.cli.chat_state import Chat
from colibri_client.cli.session import read_image
from colibri_client.generation.report import timings
from colibrid.common.errors import ColibriError
from colibrid.common.model_defaults import KEYS, OPTION_KEYS, ModelDefaults, parse_key, parse_value
from colibrid.common.terminal import say
from colibrid.ipc.protocol import check_conversation_name

# A path such as /etc/hosts is no command.
_COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)
_SETTING = re.compile(r"([^\s=]*)\s*(=?)\s*(.*)", re.DOTALL)
_KEYS_HELP = {
    "//TEXT": "Send a message that begins with a slash",
    "Tab": "Complete a command",
    "Ctrl-C": "Stop the answer",
    "Alt-Enter": "Add a line to the message",
}


def _retry(chat: Chat, _: str) -> None:
    if chat.unanswered is not None:
        chat.answer(chat.unanswered)
        return
    history, last = chat.session.last_exchange()
    if not last:
        raise ColibriError("there is no message to answer again")
    before = chat.session.conversation
    chat.answer(last[0], history)
    if chat.session.conversation is not before and chat.session.conversation.messages == before.messages:
        say("That is the same answer. To vary it, /set temperature higher, or /set seed -1.")


def _undo(chat: Chat, _: str) -> None:
    if chat.images:
        say("Took back the images for the next message.")
        chat.images = []
        return
    if chat.unanswered is not None:
        say(f"Took back {chat.unanswered.content[:60]!r}, which had no answer.")
        chat.unanswered = None
        return
    history, last = chat.session.last_exchange()
    if not last:
        raise ColibriError("there is no message to take back")
    chat.session.edit(messages=history)
    say(f"Took back {last[0].content[:60]!r} and its answer.")


def _clear(chat: Chat, _: str) -> None:
    name = chat.session.name
    chat.session.clear()
    chat.unanswered = None
    chat.images = []
    kept = f", which is not saved. {name} stays as it was" if name else ""
    say(f"Started a new conversation{kept}.")


def _show_settings(chat: Chat, keys: tuple[str, ...]) -> None:
    chat.runner.refresh_defaults()
    own = {key: chat.options.get(key) for key in OPTION_KEYS}
    own |= {"system": chat.session.system, "think": chat.session.conversation.think, "context": chat.context}
    own["image_tokens"] = chat.image_tokens
    for key in keys:
        if pairs := ModelDefaults(**{key: own[key]}).pairs():
            say(" ".join(pairs))
        elif pairs := ModelDefaults(**{key: getattr(chat.runner.defaults, key)}).pairs():
            say(f"{' '.join(pairs)} (from `colibrid set`)")
        else:
            say(f"{key} is the model's default")


def _set(chat: Chat, argument: str) -> None:
    match = _SETTING.fullmatch(argument)
    assert match
    name, sign, text = match.groups()
    if not argument:
        _show_settings(chat, KEYS)
        return
    key = parse_key(name)
    if text or sign:
        value = parse_value(key, text) if text else None
        if key == "system":
            chat.session.set_system(value)
        elif key == "think":
            chat.session.edit(think=value)
        elif key == "context":
            chat.set_context(value)
        elif key == "image_tokens":
            chat.image_tokens = chat.runner.vision.max_tokens = value
        else:
            chat.options[key] = value
    _show_settings(chat, (key,))


def _setter(key: str) -> Callable[[Chat, str], None]:
    return lambda chat, text: _set(chat, f"{key}={text}" if text else key)


def _model(chat: Chat, model: str) -> None:
    if model:
        chat.load(os.path.expanduser(model))  # noqa: PTH111  (it may be a name or a hub id)
    say(f"Chatting with {chat.runner.name}.")


def _image(chat: Chat, name: str) -> None:
    if not name:
        raise ColibriError("name the image's file: /image FILE")
    with suppress(ValueError):  # A terminal quotes or escapes the name of a file that is dropped on it.
        [name] = [name] if os.path.lexists(name) else shlex.split(name)
    chat.attach([read_image(Path(os.path.expanduser(name)))])  # noqa: PTH111  (it raises for an unknown user)
    say(f"{name} goes with your next message.")


def _save(chat: Chat, name: str) -> None:
    if not name and not chat.session.name:
        raise ColibriError("give the conversation a name: /save NAME")
    chat.session.rename(check_conversation_name(name or chat.session.name))
    chat.session.save()
    say(f"Saved as {chat.session.name}. Every turn is saved there from now on.")


def _stats(chat: Chat, _: str) -> None:
    say(timings(chat.last_report) if chat.last_report else "No answer yet.")


def _help(_: Chat, __: str) -> None:
    rows = {f"{name} {command.argument}": command.summary for name, command in COMMANDS.items()} | _KEYS_HELP
    say("\n".join(f"{usage:20}{summary}" for usage, summary in rows.items()))


def _leave(_: Chat, __: str) -> None:
    raise EOFError


class SlashCommand(NamedTuple):
    run: Callable[[Chat, str], None]
    summary: str
    argument: str = ""


COMMANDS = {
    "/retry": SlashCommand(_retry, "Answer the last message again"),
    "/undo": SlashCommand(_undo, "Take back the last message and its answer"),
    "/clear": SlashCommand(_clear, "Start a new conversation"),
    "/set": SlashCommand(_set, "Show the settings, or change one. KEY= resets it", "[KEY VALUE]"),
    "/system": SlashCommand(_setter("system"), "Show or change the system message", "[TEXT]"),
    "/think": SlashCommand(_setter("think"), "Show or change whether the model reasons", "[on|off]"),
    "/model": SlashCommand(_model, "Show the model, or go on with another", "[MODEL]"),
    "/image": SlashCommand(_image, "Show the model an image, with the next message", "FILE"),
    "/save": SlashCommand(_save, "Save the conversation under a new name, and go on there", "NAME"),
    "/stats": SlashCommand(_stats, "Show the last answer's timings"),
    "/help": SlashCommand(_help, "List the commands"),
    "/bye": SlashCommand(_leave, "Leave (or Ctrl-D)"),
}


def take_line(chat: Chat, line: str) -> None:
    """Run a command, or send a message."""
    match = _COMMAND.fullmatch(line)
    if not match:
        chat.send(line[1:] if line.startswith("//") else line)
        return
    name, argument = match.groups("")
    command = COMMANDS.get("/help" if name == "/?" else name)
    if not command:
        raise ColibriError(f"there is no command {name[:60]}. /help lists them, and // sends a slash")
    if argument and not command.argument:
        raise ColibriError(f"{name} takes nothing after it. To send this as a message, begin it with //")
    command.run(chat, argument)
