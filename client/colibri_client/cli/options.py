"""The flags that the commands which generate text share."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from colibri_client.cli.loading import threads_option, yes_option
from colibri_client.engine.limits import MAX_PREFILL_CHUNK
from colibrid.common.errors import ColibriError
from colibrid.common.terminal import cluster_option, parsed_by, socket_option
from colibrid.ipc.completion import complete_conversation
from colibrid.ipc.protocol import check_conversation_name

Command = Callable[..., None]


def decorating(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


_FRACTION = click.FloatRange(0, 1)
_POSITIVE = click.IntRange(min=1)
_FILE = click.Path(dir_okay=False, path_type=Path)
session_option = click.option(
    "--session",
    metavar="NAME",
    callback=parsed_by(check_conversation_name),
    shell_complete=complete_conversation,
    help="Save the conversation under this name, or resume it.",
)
image_option = click.option(
    "--image",
    "images",
    type=click.Path(path_type=Path),
    metavar="FILE",
    multiple=True,
    help="Show the model this image, with the first message. May be repeated.",
)
shared_options = decorating(
    click.option("--system", help="The system message."),
    click.option("--think/--no-think", default=None, help="Reason before answering. [default: the model's]"),
    click.option("--max-tokens", type=_POSITIVE, help="The most tokens in an answer."),
    click.option("--temperature", type=click.FloatRange(0, 100), help="0 is greedy. [default: the model's, or 0.7]"),
    click.option("--top-k", type=click.IntRange(min=0), help="0 keeps every token. [default: the model's, or 40]"),
    click.option("--top-p", type=_FRACTION, help="[default: the model's, or 0.95]"),
    click.option("--min-p", type=_FRACTION, help="[default: the model's, or 0]"),
    click.option("--repetition-penalty", type=click.FloatRange(0.01, 100), help="[default: the model's, or 1: none]"),
    click.option("--seed", type=int, help="The same seed gives the same answer. -1 is a new one each time."),
    click.option("--stop", multiple=True, help="End the answer before this text. May be repeated."),
    click.option("--grammar", type=_FILE, help="Hold the answer to the GBNF grammar in this file."),
    click.option("--json-schema", type=_FILE, help="Hold the answer to the JSON Schema in this file."),
    click.option(
        "--draft",
        metavar="auto|N",
        callback=lambda _, __, text: int(text) if text and re.fullmatch(r"\d{1,9}", text) else text,
        help="Tokens to guess and check in one pass. Changes speed only. [default: auto]",
    ),
    click.option(
        "--no-prompt-cache",
        "prompt_cache",
        flag_value=False,
        default=True,
        help="Neither reuse nor save a prompt's state.",
    ),
    click.option(
        "--context", type=_POSITIVE, envvar="COLIBRI_CONTEXT", show_envvar=True, help="[default: the model's limit]"
    ),
    threads_option,
    click.option(
        "--prefill-chunk",
        type=click.IntRange(1, MAX_PREFILL_CHUNK),
        help="Prompt tokens computed at a time. [default: 512 to 4096]",
    ),
    click.option("--verbose", is_flag=True, help="Show timings."),
    cluster_option,
    yes_option,
    socket_option,
)


def _read_grammar(gbnf: Path | None, schema: Path | None) -> str | None:
    path = gbnf or schema
    if not path:
        return None
    if gbnf and schema:
        raise click.UsageError("give --grammar or --json-schema, not both")
    from colibri_client.grammar.files import read_grammar

    return read_grammar(path, is_schema=bool(schema))


def take_loading_options(options: dict[str, Any]) -> dict[str, Any]:
    """Take out what `open_model` needs. What is left is about answers, and is checked now."""
    from colibri_client.generation.options import choose_options

    loading = {key: options.pop(key) for key in ("socket", "yes", "context", "threads", "prefill_chunk", "cluster")}
    options["grammar"] = _read_grammar(options["grammar"], options.pop("json_schema"))
    options["stop"] = options["stop"] or None  # so that the stored ones apply
    try:
        choose_options({}, options)
    except ColibriError as error:
        raise click.UsageError(str(error)) from error
    return loading
