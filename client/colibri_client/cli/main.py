import functools
import io
import re
import select
import sys
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from colibri_client.cli.atlas import atlas
from colibri_client.cli.eval import eval_
from colibri_client.cli.loading import open_model, threads_option, yes_option
from colibri_client.engine.limits import MAX_PREFILL_CHUNK
from colibrid.common.documents import require_no_nuls
from colibrid.common.errors import ColibriError, UnknownModelError
from colibrid.common.terminal import Commands, json_option, parsed_by, print_json, say, socket_option
from colibrid.ipc.protocol import check_conversation_name

PATIENCE_SECONDS = 2

Command = Callable[..., None]


def _decorating(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


_FRACTION = click.FloatRange(0, 1)
_POSITIVE = click.IntRange(min=1)
_FILE = click.Path(dir_okay=False, path_type=Path)
shared_options = _decorating(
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


def _loading(options: dict[str, Any]) -> dict[str, Any]:
    """Take out what `open_model` needs. What is left is about answers, and is checked now."""
    from colibri_client.generation.options import choose_options

    loading = {key: options.pop(key) for key in ("socket", "yes", "context", "threads", "prefill_chunk")}
    options["grammar"] = _read_grammar(options["grammar"], options.pop("json_schema"))
    try:
        choose_options({}, options)
    except ColibriError as error:
        raise click.UsageError(str(error)) from error
    return loading


def _piped_input() -> str:
    from colibri_client.chat.tokenizer import MAX_PROMPT_CHARACTERS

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
    return require_no_nuls(text, "the piped input")


@click.group(cls=Commands)
@click.version_option(package_name="colibrid")
def main() -> None:
    """Talk to a model that the colibrid daemon keeps warm.

    MODEL is a name from `colibrid list`, a path, or a Hugging Face id.
    """


main.add_command(eval_)
main.add_command(atlas)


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
        try:
            runner = open_model(saved.model, **loading)
        except UnknownModelError as error:
            raise ColibriError(
                f"the conversation {session!r} used {saved.model!r}, which is gone. Name a model to go on with"
            ) from error
    else:
        runner = open_model(model, **loading)
    with closing(runner):
        begun = Session.resume(runner, saved, think) if saved else Session.begin(runner, session, system, think)
        Chat(runner, begun, options, verbose).run()


@main.command()
@click.argument("model")
@click.argument("prompt", required=False)
@shared_options
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the end of the turn.")
@click.option("--show-prompt", is_flag=True, help="Print the prompt as the model would get it, and no answer.")
@json_option
def run(
    model: str, prompt: str | None, system: str | None, think: bool | None, as_json: bool, verbose: bool, **options: Any
) -> None:
    """Print one answer. Piped input goes before PROMPT."""
    raw = options["raw"]
    if raw and (system, think) != (None, None):
        flag = "--system" if system is not None else "--think" if think else "--no-think"
        raise click.UsageError(f"{flag} needs the chat template, which --raw skips")
    shows_prompt = options.pop("show_prompt")
    piped = _piped_input()
    text = piped + (prompt or "") if raw else "\n\n".join(filter(None, [piped.rstrip("\n"), prompt]))
    if not text:
        raise click.UsageError("give a PROMPT, or pipe one in")
    from colibri_client.chat.context import CountingLimit
    from colibri_client.cli.output import ending_notice, print_answer, print_text
    from colibri_client.generation.report import Report, timings

    report = Report()
    with closing(open_model(model, **_loading(options))) as runner:
        turns = {"system": system, "user": text}
        messages = [{"role": role, "content": content} for role, content in turns.items() if content is not None]
        context = CountingLimit.beside(runner.context) if shows_prompt else runner.context
        if raw:
            tokens = runner.tokenizer.encode_raw(text, context)
        else:
            tokens = runner.template.encode(messages, think, context=context)
        if shows_prompt:
            spelled = runner.tokenizer.decode(tokens)
            return print_json({"prompt": spelled, "token_ids": tokens}) if as_json else print_text(spelled)
        pieces = runner.generate(tokens, options, report)
        if as_json:
            for _ in pieces:
                pass
            print_json(report)
        else:
            print_answer(pieces)
    if notice := ending_notice(report, runner.context):
        say(notice)
    elif options["grammar"] and report.finish_reason == "length":
        say("--max-tokens cut the answer off before it was complete.")
    if verbose:
        say(timings(report))
    return None


class _Lines(click.types.StringParamType):
    """In a variable, click would split a list at any space, and a key may have one."""

    envvar_list_splitter = "\n"


server_options = _decorating(
    click.argument("model", required=False, envvar=["COLIBRI_MODEL", "COLI_MODEL"]),
    click.option("--host", default="127.0.0.1", envvar="COLIBRI_HOST", show_default=True, help="Others need a key."),
    click.option("--port", type=click.IntRange(0, 65535), default=8000, envvar="COLIBRI_PORT", show_default=True),
    click.option(
        "--api-key",
        type=_Lines(),
        multiple=True,
        envvar="COLIBRI_API_KEY",
        help="A key that requests may have. Each has cached prompts of its own. Prefer COLIBRI_API_KEY, a key a line.",
    ),
    click.option(
        "--allow-host", multiple=True, envvar="COLIBRI_ALLOW_HOST", help="A name that this server is reached by."
    ),
    click.option(
        "--allow-origin", multiple=True, envvar="COLIBRI_ALLOW_ORIGIN", help="A site whose pages may call it."
    ),
    click.option("--parallel", type=click.IntRange(1, 256), default=8, show_default=True, help="Answers at a time."),
    click.option("--queue", type=click.IntRange(0), default=64, show_default=True, help="Requests that may wait."),
    shared_options,
)


def _run_server(opens_page: bool, model: str | None, system: str | None, think: bool | None, **options: Any) -> None:
    from colibri_client.api.generation_request import Defaults
    from colibri_client.cli.serve import Flags, run_server

    flags = Flags(*map(options.pop, Flags._fields))
    run_server(model, flags, _loading(options), Defaults(system, think, options), opens_page)


@main.command()
@server_options
def serve(**options: Any) -> None:
    """Serve every registered model over HTTP, in OpenAI's and Anthropic's protocols, and the dashboard.

    MODEL answers the requests that name none. The flags about answers are defaults, which a request overrides.
    """
    _run_server(opens_page=False, **options)


@main.command()
@server_options
def web(**options: Any) -> None:
    """Open the dashboard in a browser. Otherwise this is `serve`."""
    _run_server(opens_page=True, **options)
