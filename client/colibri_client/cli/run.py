"""The `run` command."""

import io
import select
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from colibri_client.cli.loading import open_model
from colibri_client.cli.options import image_option, session_option, shared_options, take_loading_options
from colibrid.common.documents import require_no_nuls
from colibrid.common.errors import ColibriError
from colibrid.common.terminal import json_option, print_json, say
from colibrid.ipc.completion import complete_model
from colibrid.ipc.protocol import Turn

PATIENCE_SECONDS = 2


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


@click.command()
@click.argument("model", shell_complete=complete_model)
@click.argument("prompt", required=False)
@image_option
@session_option
@shared_options
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the end of the turn.")
@click.option("--show-prompt", is_flag=True, help="Print the prompt as the model would get it, and no answer.")
@json_option
def run(
    model: str,
    prompt: str | None,
    images: tuple[Path, ...],
    session: str | None,
    system: str | None,
    think: bool | None,
    show_prompt: bool,
    as_json: bool,
    verbose: bool,
    **options: Any,
) -> None:
    """Print one answer. Piped input goes before PROMPT."""
    raw = options["raw"]
    flags = {"--system": system, "--think" if think else "--no-think": think, "--session": session}
    for flag, value in (flags | {"--image": images or None}).items():
        if raw and value is not None:
            raise click.UsageError(f"{flag} needs the chat template, which --raw skips")
    piped = _piped_input()
    text = piped + (prompt or "") if raw else "\n\n".join(filter(None, [piped.rstrip("\n"), prompt]))
    if not text and not images:
        raise click.UsageError("give a PROMPT, or pipe one in")
    from colibri_client.chat.context import CountingLimit
    from colibri_client.cli.output import ending_notice, print_answer, print_prompt
    from colibri_client.cli.session import Session, find_saved, read_image
    from colibri_client.generation.report import Report, timings

    question = Turn("user", text, images=[read_image(path) for path in images])
    report = Report()
    show = list if as_json else print_answer
    loading = take_loading_options(options)
    saved = find_saved(loading["socket"], session, system) if session else None
    with closing(open_model(model, **loading)) as runner, ExitStack() as on_leaving:
        context = CountingLimit.beside(runner.context) if show_prompt else runner.context
        if raw:
            tokens = runner.tokenizer.encode_raw(text, context)
            if show_prompt:
                return print_prompt(runner.tokenizer.decode(tokens), tokens, as_json)
            show(runner.generate(tokens, options, report))
        else:
            name = None if show_prompt else session
            begun = Session.resume(runner, saved, think) if saved else Session.begin(runner, name, system, think)
            if show_prompt:
                tokens = begun.prompt_for(question, context=context)
                return print_prompt(runner.tokenizer.decode(tokens), tokens, as_json)
            on_leaving.callback(begun.save)  # after Ctrl-C too, and a failure to save must not cost the answer
            begun.answer(question, options, report, show)
        if as_json:
            print_json(report)
    if notice := ending_notice(report, runner.context):
        say(notice)
    elif options["grammar"] and report.finish_reason == "length":
        say("--max-tokens cut the answer off before it was complete.")
    if verbose:
        say(timings(report))
    return None
