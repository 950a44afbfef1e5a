"""The `serve` and `web` commands, and their flags."""

from typing import Any

import click

from colibri_client.cli.options import decorating, shared_options, take_loading_options
from colibrid.ipc.completion import complete_model


class _Lines(click.types.StringParamType):
    """In a variable, click would split a list at any space, and a key may have one."""

    envvar_list_splitter = "\n"


server_options = decorating(
    click.argument("model", required=False, envvar=["COLIBRI_MODEL", "COLI_MODEL"], shell_complete=complete_model),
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
    run_server(model, flags, take_loading_options(options), Defaults(system, think, options), opens_page)


@click.command()
@server_options
def serve(**options: Any) -> None:
    """Serve every registered model over HTTP, in OpenAI's, Anthropic's and ollama's protocols, and the dashboard.

    MODEL answers the requests that name none. The flags about answers are defaults, which a request overrides.
    """
    _run_server(opens_page=False, **options)


@click.command()
@server_options
def web(**options: Any) -> None:
    """Open the dashboard in a browser. Otherwise this is `serve`."""
    _run_server(opens_page=True, **options)
