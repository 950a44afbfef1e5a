"""Named conversations, which the daemon keeps."""

import time
from pathlib import Path
from typing import Any

import msgspec

from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from colibrid.ipc.launch import reconnect

_PART_BYTES = protocol.MAX_REQUEST_BYTES // 2


def read(connection: Connection, name: str) -> protocol.Conversation | None:
    return connection.ask(protocol.ReadConversation(name), protocol.Found).conversation


def require(connection: Connection, name: str) -> protocol.Conversation:
    if conversation := read(connection, name):
        return conversation
    raise ColibriError(f"no conversation is named {name!r}. `colibrid kv list` shows yours")


def plain_messages(conversation: protocol.Conversation) -> list[dict[str, Any]]:
    """As `Model.chat` takes them, with each image as a data URL."""
    from colibri_client.images.files import Image

    return [
        msgspec.to_builtins(turn)
        | ({"images": [Image(data).data_url() for data in turn.images]} if turn.images else {})
        for turn in conversation.messages
    ]


def _send(connection: Connection, data: bytes, replaces: float) -> str:
    *first, last = range(0, len(data), _PART_BYTES)
    for start in first:
        connection.ask(protocol.SaveConversation(start, data[start : start + _PART_BYTES], False), protocol.Done)
    return connection.ask(protocol.SaveConversation(last, data[last:], True, replaces), protocol.Saved).name


def save(socket: Path, conversation: protocol.Conversation) -> protocol.Conversation:
    """Returns what is now on the drive. Its name is another if a second chat has changed this one meanwhile."""
    dated = msgspec.structs.replace(conversation, saved_at=time.time())
    data = msgspec.json.encode(dated)
    with reconnect(socket) as connection:
        try:
            return msgspec.structs.replace(dated, name=_send(connection, data, conversation.saved_at))
        except ColibriError:
            if connection.is_alive:
                raise
    with reconnect(socket) as connection:  # the daemon died on the way. Saving the same twice does no harm
        return msgspec.structs.replace(dated, name=_send(connection, data, conversation.saved_at))
