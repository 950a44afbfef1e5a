"""Commands for saved state: named conversations, and the KV state of prompts."""

from datetime import datetime
from pathlib import Path

import click

from colibrid.cli.lookup import find_registered
from colibrid.common.sizes import format_size
from colibrid.common.terminal import json_option, print_json, say, socket_option
from colibrid.ipc import protocol
from colibrid.ipc.completion import complete_conversation, complete_model
from colibrid.ipc.launch import connect_or_start

PREFIXES_SHOWN = 20


@click.group(short_help="List and delete conversations and saved KV state.")
def kv() -> None:
    """Your named conversations, and the KV state that spares a prompt from being computed twice."""


def _when(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%F %H:%M}"


def _show(listing: protocol.KVListing) -> None:
    from rich.text import Text

    from colibrid.cli.drawing import console, table
    from colibrid.cli.views import kv_line

    conversations = table("CONVERSATION", "MODEL", "MESSAGES", "TOKENS", "SAVED")
    for each in listing.conversations:
        conversations.add_row(
            Text(each.name), Text(each.model), str(each.message_count), str(each.tokens), _when(each.saved_at)
        )
    has_snapshots = any(prefix.snapshots for prefix in listing.prefixes)
    prefixes = table("PROMPT", "MODEL", "TOKENS", "SIZE", "USED", *(["SNAPSHOTS"] if has_snapshots else []))
    for prefix in listing.prefixes[:PREFIXES_SHOWN]:
        facts = [str(prefix.tokens), format_size(prefix.size_bytes), _when(prefix.used_at)]
        if prefix.snapshots:
            facts.append(f"{len(prefix.snapshots)}, the last at {prefix.snapshots[-1]}")
        prefixes.add_row(prefix.id[: protocol.SHORT_ID_DIGITS], Text(prefix.model or "(replaced)"), *facts)
    hidden = len(listing.prefixes) - PREFIXES_SHOWN
    if hidden > 0:
        prefixes.add_row(f"{hidden} older")
    for shown in (conversations, prefixes):
        if shown.row_count:
            console().print(shown, "")
    console().print(kv_line(listing.usage))


@kv.command("list")
@json_option
@socket_option
def list_(as_json: bool, socket: Path | None) -> None:
    """List your conversations and cached prompts. Prompts that start alike share their storage."""
    with connect_or_start(socket) as connection:
        listing = connection.ask(protocol.ListKV(), protocol.KVListing)
    if as_json:
        print_json(protocol.plain(listing))
    else:
        _show(listing)


@kv.command()
@click.argument("model", required=False, shell_complete=complete_model)
@socket_option
def clear(model: str | None, socket: Path | None) -> None:
    """Delete your cached prompts, of MODEL or of all. Named conversations stay."""
    with connect_or_start(socket) as connection:
        name = model and find_registered(connection, model).name
        deleted = connection.ask(protocol.DeleteKV(model=name), protocol.Deleted)
    say(f"Deleted {format_size(deleted.nbytes)} of KV state. Conversations stay: `colibrid kv rm NAME` deletes one.")


@kv.command()
@click.argument("name", shell_complete=complete_conversation)
@socket_option
def rm(name: str, socket: Path | None) -> None:
    """Delete a named conversation."""
    with connect_or_start(socket) as connection:
        connection.ask(protocol.DeleteConversation(name), protocol.Done)
    say(f"Deleted the conversation {name}. Its tokens stay among the cached prompts until `colibrid kv clear`.")
