"""The `run` command."""

import io
import select
import sys
from contextlib import closing
from typing import Any

import click

from colibri_client.cli.loading import open_model
from colibri_client.cli.options import shared_options, take_loading_options
from colibrid.common.documents import require_no_nuls
from colibrid.common.errors import ColibriError
from colibrid.common.terminal import json_option, print_json, say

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
    with closing(open_model(model, **take_loading_options(options))) as runner:
        turns = {"system": system, "user": text}
        messages = [{"role": role, "content": content} for role, content in turns.items() if content is not None]
        context = CountingLimit.beside(runner.context) if shows_prompt else runner.context
        if raw:
            tokens = runner.tokenizer.encode_raw(text, context)
        else:
            tokens = runner.encode_chat(messages, think, context=context)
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
