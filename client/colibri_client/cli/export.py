"""The `export` command."""

from pathlib import Path

import click

from colibrid.common.terminal import parsed_by, print_json, socket_option
from colibrid.ipc.completion import complete_conversation
from colibrid.ipc.launch import connect_or_start
from colibrid.ipc.protocol import Conversation, check_conversation_name


def _image_link(data: bytes) -> str:
    from colibri_client.images.files import Image

    return f"![An image]({Image(data).data_url()})"


def as_markdown(conversation: Conversation) -> str:
    """The messages are left as they are, since most are Markdown already. Reasoning is quoted before its answer."""
    blocks = [f"# {conversation.name}", f"With {conversation.model}, begun {conversation.started_at:%F %H:%M}."]
    for turn in conversation.messages:
        blocks.append(f"## {turn.role.capitalize()}")
        if turn.reasoning:
            blocks.append("\n".join(f"> {line}".rstrip() for line in turn.reasoning.strip().splitlines()))
        blocks += map(_image_link, turn.images)
        blocks.append(turn.content.strip("\n"))
    return "\n\n".join(filter(None, blocks)) + "\n"


@click.command()
@click.argument("name", callback=parsed_by(check_conversation_name), shell_complete=complete_conversation)
@click.option("--json", "as_json", is_flag=True, help="Print its messages, as a JSON array.")
@socket_option
def export(name: str, as_json: bool, socket: Path | None) -> None:
    """Print a named conversation, as Markdown."""
    from colibri_client.cli.output import print_text
    from colibri_client.library import conversations

    with connect_or_start(socket) as connection:
        conversation = conversations.require(connection, name)
    if as_json:
        print_json(conversations.plain_messages(conversation))
    else:
        print_text(as_markdown(conversation))
