import click

from colibri_client.cli.atlas import atlas
from colibri_client.cli.batch import batch
from colibri_client.cli.chat import chat
from colibri_client.cli.eval import eval_
from colibri_client.cli.export import export
from colibri_client.cli.run import run
from colibri_client.cli.server_commands import serve, web
from colibrid.common.terminal import Commands


@click.group(cls=Commands)
@click.version_option(package_name="colibrid")
def main() -> None:
    """Talk to a model that the colibrid daemon keeps warm.

    MODEL is a name from `colibrid list`, a path, or a Hugging Face id.
    """


main.add_command(chat)
main.add_command(run)
main.add_command(batch)
main.add_command(export)
main.add_command(serve)
main.add_command(web)
main.add_command(eval_)
main.add_command(atlas)
