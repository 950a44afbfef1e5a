import io
import re
import select
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

import click
from click.core import ParameterSource

from colibri_client.cli.opening import open_model
from colibrid.errors import ColibriError
from colibrid.protocol import check_conversation_name
from colibrid.terminal import Commands, json_option, parsed_by, print_json, say, socket_option

PATIENCE_SECONDS = 2

_FRACTION, _POSITIVE = click.FloatRange(0, 1), click.IntRange(min=1)
_SHARED_OPTIONS = (
    click.option("--system", help="The system message."),
    click.option("--think/--no-think", default=None, help="Reason before answering. [default: the model's]"),
    click.option("--max-tokens", type=_POSITIVE, help="The most tokens in an answer."),
    click.option("--temperature", type=click.FloatRange(0, 100), help="0 is greedy. [default: the model's, or 0.7]"),
    click.option("--top-k", type=click.IntRange(min=0), help="0 keeps every token. [default: the model's, or 40]"),
    click.option("--top-p", type=_FRACTION, help="[default: the model's, or 0.95]"),
    click.option("--min-p", type=_FRACTION, help="[default: the model's, or 0]"),
    click.option("--seed", type=int, help="The same seed gives the same answer."),
    click.option("--stop", multiple=True, help="End the answer before this text. May be repeated."),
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
    click.option("--context", type=_POSITIVE, envvar="COLIBRI_CONTEXT", help="[default: the model's limit]"),
    click.option("--threads", type=_POSITIVE, envvar="COLIBRI_THREADS", help="[default: the physical cores]"),
    click.option("--prefill-chunk", type=_POSITIVE, help="Prompt tokens computed at a time. [default: 512]"),
    click.option("--verbose", is_flag=True, help="Show timings."),
    click.option("--yes", "-y", is_flag=True, help="Download a missing model without asking."),
    socket_option,
)


def shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_SHARED_OPTIONS):
        command = option(command)
    return command


def _loading(options: dict[str, Any]) -> dict[str, Any]:
    """Take out what `open_model` needs. What is left are the choices about answers, which are checked now."""
    from colibri_client.generation.options import choose_options

    loading = {key: options.pop(key) for key in ("socket", "yes", "context", "threads", "prefill_chunk")}
    try:
        choose_options({}, options)
    except ColibriError as error:
        raise click.UsageError(str(error)) from error
    return loading


def _piped_input() -> str:
    from colibri_client.generation.tokenizer import MAX_PROMPT_CHARACTERS

    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if not select.select([sys.stdin], [], [], PATIENCE_SECONDS)[0]:
        say("Waiting for piped input. If there is none, add </dev/null")
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(MAX_PROMPT_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise ColibriError(f"the piped input is not UTF-8 text: {error.reason}") from error
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ColibriError(f"the piped input is over the limit of {MAX_PROMPT_CHARACTERS} characters")
    return text


@click.group(cls=Commands)
@click.version_option(package_name="colibrid")
def main() -> None:
    """Talk to a model that the colibrid daemon keeps warm.

    MODEL is a name from `colibrid list`, a path, or a Hugging Face id.
    """


@main.command()
@click.argument("model", required=False, envvar=["COLIBRI_MODEL", "COLI_MODEL"])
@click.option(
    "--session",
    metavar="NAME",
    callback=parsed_by(check_conversation_name),
    help="Save the conversation under this name, or resume it.",
)
@shared_options
def chat(
    model: str | None, session: str | None, system: str | None, think: bool | None, verbose: bool, **options: Any
) -> None:
    """Chat with MODEL: by default a resumed conversation's, or COLIBRI_MODEL, or else the one last used."""
    from colibri_client.cli.chat import Chat
    from colibri_client.cli.session import Session, find_saved

    loading = _loading(options)
    saved = find_saved(loading["socket"], session, system) if session else None
    if saved and click.get_current_context().get_parameter_source("model") != ParameterSource.COMMANDLINE:
        model = saved.model
    with closing(open_model(model, **loading)) as runner:
        begun = Session.resume(runner, saved, think) if saved else Session.begin(runner, session, system, think)
        Chat(runner, begun, options, verbose).run()


@main.command()
@click.argument("model")
@click.argument("prompt", required=False)
@shared_options
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the end of the turn.")
@json_option
def run(
    model: str, prompt: str | None, system: str | None, think: bool | None, as_json: bool, verbose: bool, **options: Any
) -> None:
    """Print one answer. Piped input goes before PROMPT."""
    if (raw := options["raw"]) and (system, think) != (None, None):
        flag = "--system" if system is not None else "--think" if think else "--no-think"
        raise click.UsageError(f"{flag} needs the chat template, which --raw skips")
    piped = _piped_input()
    text = piped + (prompt or "") if raw else "\n\n".join(filter(None, [piped.rstrip("\n"), prompt]))
    if not text:
        raise click.UsageError("give a PROMPT, or pipe one in")
    from colibri_client.cli.output import ending_notice, print_answer, timings
    from colibri_client.generation.loop import Report

    report = Report()
    with closing(open_model(model, **_loading(options))) as runner:
        turns = {"system": system, "user": text}
        messages = [{"role": role, "content": content} for role, content in turns.items() if content is not None]
        tokens = runner.tokenizer.encode_raw(text) if raw else runner.template.encode(messages, think)
        pieces = runner.generate(tokens, options, report)
        if as_json:
            for _ in pieces:
                pass
            print_json(report)
        else:
            print_answer(pieces)
    if notice := ending_notice(report, runner.context):
        say(notice)
    if verbose:
        say(timings(report))
