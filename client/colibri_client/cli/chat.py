"""The `chat` command."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from colibri_client.cli.loading import open_model
from colibri_client.cli.options import image_option, session_option, shared_options, take_loading_options
from colibrid.common.errors import ColibriError, UnknownModelError
from colibrid.ipc.completion import complete_model


@click.command()
@click.argument("model", required=False, envvar=["COLIBRI_MODEL", "COLI_MODEL"], shell_complete=complete_model)
@image_option
@session_option
@shared_options
def chat(
    model: str | None,
    images: tuple[Path, ...],
    session: str | None,
    system: str | None,
    think: bool | None,
    verbose: bool,
    **options: Any,
) -> None:
    """Chat with MODEL: by default a resumed conversation's, or COLIBRI_MODEL, or else the one last used."""
    from colibri_client.cli.chat_state import Chat
    from colibri_client.cli.repl import converse
    from colibri_client.cli.session import Session, find_saved, read_image

    loading = take_loading_options(options)
    files = [read_image(path) for path in images]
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
        with closing(Chat(begun, options, loading, verbose)) as ongoing:
            ongoing.attach(files)
            converse(ongoing, loading["socket"])
