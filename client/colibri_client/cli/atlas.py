"""The `atlas` command."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from colibri_client.cli.loading import open_model, threads_option, yes_option
from colibrid.common.terminal import json_option, print_json, progress_bars, say, socket_option
from colibrid.ipc import protocol
from colibrid.ipc.completion import complete_model
from colibrid.ipc.launch import reconnect

SHOWN_EXPERTS = 3


def _summary(topics: list[protocol.Topic], layers: list[int]) -> list[dict[str, Any]]:
    from colibri_client.atlas.affinity import affinities, specialists

    shares = affinities(topics)
    each = shares.shape[1] // len(layers)
    return [
        {
            "name": topic.name,
            "tokens": topic.tokens,
            "specialists": [
                {"layer": layers[x // each], "expert": x % each, "affinity": round(float(row[x]), 3)} for x in experts
            ],
        }
        for topic, row, experts in zip(topics, shares, specialists(shares), strict=True)
    ]


def _show(summary: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("TOPIC", "TOKENS", "SPECIALISTS", "MOST DEVOTED (LAYER/EXPERT)", box=None, pad_edge=False)
    for topic in summary:
        best = (f"{x['layer']}/{x['expert']} {x['affinity']:.0%}" for x in topic["specialists"][:SHOWN_EXPERTS])
        name = "".join(filter(str.isprintable, topic["name"]))
        table.add_row(Text(name), str(topic["tokens"]), str(len(topic["specialists"])), ", ".join(best))
    Console(highlight=False).print(table)


@click.command(short_help="Measure which topics each expert serves.")
@click.argument("model", shell_complete=complete_model)
@click.argument("text_files", nargs=-1, type=click.Path(dir_okay=False, path_type=Path))
@click.option("--no-built-in", is_flag=True, help="Use only your own topics.")
@click.option(
    "--tokens",
    type=click.IntRange(16, protocol.MAX_TOPIC_TOKENS),
    default=2048,
    show_default=True,
    help="The most to take from each text.",
)
@threads_option
@yes_option
@json_option
@socket_option
def atlas(
    model: str,
    text_files: tuple[Path, ...],
    no_built_in: bool,
    tokens: int,
    threads: int | None,
    yes: bool,
    as_json: bool,
    socket: Path | None,
) -> None:
    """Route texts on a dozen topics through MODEL, and store which experts serve each, for the dashboard's Atlas.

    Each UTF-8 file that you give is one more topic, named after the file. The model's learned heat is left as it is.
    """
    from colibri_client.atlas.profiling import profile, read_topics, tokenise

    texts = read_topics(text_files, not no_built_in)
    with closing(open_model(model, socket, yes, None, threads, None)) as runner, progress_bars(is_bytes=False) as add:
        encoded = tokenise(runner, texts, tokens)
        advance = add("Routing", sum(map(len, encoded.values())))
        topics = [profile(runner, name, each, advance) for name, each in encoded.items()]
    with reconnect(runner.socket) as connection:
        for number, topic in enumerate(topics):
            connection.ask(protocol.SaveTopic(runner.name, topic, number, topic is topics[-1]), protocol.Done)
        summary = _summary(topics, connection.ask(protocol.GetSnapshot(runner.name), protocol.Snapshot).layers)
    if as_json:
        print_json({"model": runner.name, "topics": summary})
    else:
        _show(summary)
        say(f"Saved. `colibri-client web {runner.name}` shows it, under Atlas.")
