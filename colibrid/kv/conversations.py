"""Named conversations: a JSON file for each, replaced whole. They are the user's words, so nothing evicts them."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

import msgspec

from colibrid.common.documents import Versioned, parse_json, read_versioned
from colibrid.common.durable import sync_folder, write_durably
from colibrid.common.errors import ColibriError
from colibrid.common.home import make_private
from colibrid.common.sizes import GIB, format_size
from colibrid.ipc import protocol

log = logging.getLogger(__name__)

# 2 added reasoning and 3 images, which an older reader would drop at its next save. Only one with images needs 3.
FORMAT_VERSION = 3
MAX_CONVERSATIONS = 10_000
MAX_USER_BYTES = GIB


class _Stored(Versioned):
    conversation: protocol.Conversation


def _continues(new: protocol.Conversation, old: protocol.Conversation) -> bool:
    return new.started_at == old.started_at and new.messages[: len(old.messages)] == old.messages


class Conversations:
    """Its methods wait for the drive. Call them from one thread."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _path(self, uid: int, name: str) -> Path:
        return self._folder / str(uid) / f"{protocol.check_conversation_name(name)}.json"

    def _paths(self, uid: int) -> list[Path]:
        return list((self._folder / str(uid)).glob("*.json"))

    def names(self, uid: int) -> list[str]:
        return sorted(path.stem for path in self._paths(uid))

    def read(self, uid: int, name: str) -> protocol.Conversation | None:
        path = self._path(uid, name)
        if not path.exists():
            return None
        return msgspec.structs.replace(read_versioned(path, _Stored, FORMAT_VERSION).conversation, name=name)

    def _readable(self, uid: int) -> Iterator[protocol.Conversation]:
        for path in self._paths(uid):
            try:
                if conversation := self.read(uid, path.stem):
                    yield conversation
            except ColibriError as error:
                log.warning("a conversation is left out of the list: %s", error)

    def summaries(self, uid: int) -> list[protocol.ConversationInfo]:
        """The latest first."""
        listed = [
            protocol.ConversationInfo(each.name, each.model, len(each.messages), len(each.token_ids), each.saved_at)
            for each in self._readable(uid)
        ]
        return sorted(listed, key=lambda each: -each.saved_at)

    def save(self, uid: int, data: bytes, replaces: float) -> str:
        """Returns its name. If another chat has changed that name meanwhile, this one gets a new name beside it."""
        given = parse_json(data, protocol.Conversation, "the conversation")
        stored = self.read(uid, given.name)
        is_unchanged = bool(stored and replaces and stored.saved_at == replaces)
        if stored and not is_unchanged and not _continues(given, stored):
            names = (f"{given.name[: protocol.MAX_CONVERSATION_NAME - 6]}-{number}" for number in itertools.count(2))
            given.name = next(name for name in names if not self._path(uid, name).exists())
        path = self._path(uid, given.name)
        sizes = [other.stat().st_size for other in self._paths(uid) if other != path]
        if len(sizes) >= MAX_CONVERSATIONS or sum(sizes) + len(data) > MAX_USER_BYTES:
            raise ColibriError(
                f"a user may keep {MAX_CONVERSATIONS} conversations, in {format_size(MAX_USER_BYTES)}. "
                "`colibrid kv rm NAME` deletes one"
            )
        is_first = not path.parent.exists()
        make_private(path.parent)
        version = FORMAT_VERSION if any(turn.images for turn in given.messages) else 2
        write_durably(path, [msgspec.json.encode(_Stored(version, given))])
        for folder in path.parents[: 3 if is_first else 1]:
            sync_folder(folder)
        return given.name

    def delete(self, uid: int, name: str) -> None:
        try:
            self._path(uid, name).unlink()
        except FileNotFoundError:
            raise ColibriError(f"no conversation is named {name!r}. `colibrid kv list` shows yours") from None
