"""The `batch` command."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from colibri_client.cli.loading import open_model
from colibri_client.cli.options import shared_options, take_loading_options
from colibrid.common.errors import ColibriError
from colibrid.common.terminal import print_json, say
from colibrid.ipc.completion import complete_model


@click.command(short_help="Answer a file of requests, as many at once as memory holds.")
@click.argument("model", shell_complete=complete_model)
@click.argument("source", metavar="IN.jsonl", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
@click.option(
    "--output",
    "-o",
    metavar="OUT.jsonl",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the results here, and resume from those that it has. [default: stdout]",
)
@click.option("--parallel", type=click.IntRange(min=1), help="The most answers at a time. [default: all that fit]")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON. Needs --output.")
@shared_options
def batch(
    model: str,
    source: Path,
    output: Path | None,
    parallel: int | None,
    as_json: bool,
    system: str | None,
    think: bool | None,
    verbose: bool,
    **options: Any,
) -> None:
    """Answer every request in IN.jsonl, which is in OpenAI's batch format. Each line is like this:

    \b
    {"custom_id": "1", "url": "/v1/chat/completions",
     "body": {"messages": [{"role": "user", "content": "Hi"}]}}

    With --output, the same command resumes after any interruption. The flags about answers are defaults, which a
    request overrides. IN.jsonl may be - for stdin.
    """
    from colibri_client.api.generation_request import Defaults
    from colibri_client.batch.input_file import open_input
    from colibri_client.batch.output_file import OutputFile, open_output
    from colibri_client.batch.run import BatchRun

    source_path, path = (None if each == Path("-") else each for each in (source, output))
    if as_json and not path:
        raise click.UsageError("--json needs --output, since the results would go to stdout too")
    if path and source_path and path.is_file() and path.samefile(source_path):
        raise click.UsageError("--output is the input file. Choose another")
    loading = take_loading_options(options)
    with (
        open_input(source_path) as requests,
        open_output(path) as results,
        closing(open_model(model, **loading)) as runner,
    ):
        run = BatchRun(runner, requests, results, Defaults(system, think, options), parallel)
        try:
            run.run()
        finally:
            say(run.summary.describe())
            if run.summary.left and isinstance(results, OutputFile):
                say("Run the same command to resume.")
        if verbose:
            spent = runner.engine.spent
            say(
                f"{run.summary.forwards} passes: disk wait {spent.disk:.2f} s, experts {spent.experts:.2f} s, "
                f"attention {spent.attention:.2f} s"
            )
    if as_json:
        print_json(run.summary)
    if not run.summary.answered:
        raise ColibriError("every request failed")
