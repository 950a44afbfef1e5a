"""The `eval` command."""

import itertools
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from colibri_client.cli.loading import open_model, threads_option, yes_option
from colibrid.common.errors import ColibriError
from colibrid.common.terminal import json_option, print_json, progress_bar, socket_option
from colibrid.ipc.completion import complete_model

if TYPE_CHECKING:
    from colibri_client.evaluation.perplexity import Evaluation


def _show(found: "Evaluation") -> None:
    print(f"{found.scored_tokens} tokens scored, in windows of {found.context}")
    print(f"Perplexity       {found.perplexity:.4f}  {found.model}")
    if against := found.against:
        print(f"Perplexity       {against.perplexity:.4f}  {against.model}")
        print(f"KL divergence    {against.kl_divergence:.5f}")
        print(f"Top-1 agreement  {against.top_1_agreement:.1%}")


@click.command("eval", short_help="Measure perplexity, and what quantisation costs.")
@click.argument("model", shell_complete=complete_model)
@click.argument("text_file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--against",
    metavar="MODEL",
    shell_complete=complete_model,
    help="Also measure KL divergence from this one, and top-1 agreement.",
)
@click.option("--context", type=click.IntRange(min=4), help="Tokens in a window. [default: 512]")
@click.option("--windows", type=click.IntRange(min=1), help="Stop after so many. [default: all]")
@threads_option
@yes_option
@json_option
@socket_option
def eval_(
    model: str,
    text_file: Path,
    against: str | None,
    context: int | None,
    windows: int | None,
    threads: int | None,
    yes: bool,
    as_json: bool,
    socket: Path | None,
) -> None:
    """Measure MODEL's perplexity on a UTF-8 text of any size. The second half of each window is scored."""
    from colibri_client.evaluation.perplexity import evaluate, windows_of

    with ExitStack() as resources:
        text = resources.enter_context(text_file.open(encoding="utf-8-sig"))
        runner, other = (
            None
            if name is None
            else resources.enter_context(closing(open_model(name, socket, yes, context, threads, None)))
            for name in (model, against)
        )
        assert runner
        size = context or min(512, runner.context.tokens, (other or runner).context.tokens)
        advance = resources.enter_context(progress_bar("Evaluating", text_file.stat().st_size))
        cut = windows_of(text, (other or runner).tokenizer, size, advance)
        try:
            [found] = evaluate([runner], other, itertools.islice(cut, windows))
        except UnicodeDecodeError as error:
            raise ColibriError(f"{text_file} is not UTF-8 text: {error.reason}") from error
    (print_json if as_json else _show)(found)
