"""What `serve` and `web` do with their flags."""

import logging
import os
import threading
import webbrowser
from contextlib import closing
from typing import Any, NamedTuple

import click
import uvloop

from colibri_client.api.access import AccessPolicy
from colibri_client.api.generation_request import Defaults
from colibri_client.api.handler import ServerState
from colibri_client.api.model_pool import LoadOptions, ModelPool
from colibri_client.api.routes import build_app
from colibri_client.api.server import listen, serve, url_of
from colibri_client.cli.loading import open_model
from colibri_client.dashboard.routes import Dashboard
from colibri_client.engine.runner import Runner
from colibrid.common.errors import UnknownModelError
from colibrid.common.systemd import start_logging
from colibrid.common.terminal import say


class Flags(NamedTuple):
    host: str
    port: int
    api_key: tuple[str, ...]
    allow_host: tuple[str, ...]
    allow_origin: tuple[str, ...]
    parallel: int
    queue: int
    verbose: bool

    def access(self) -> AccessPolicy:
        hosts = frozenset(name.lower() for name in (self.host, *self.allow_host))
        origins = frozenset(url.lower().rstrip("/") for url in self.allow_origin)
        keys = tuple(os.fsencode(key.strip()) for key in self.api_key if key.strip())
        return AccessPolicy(keys, hosts, origins)


def _first_model(model: str | None, loading: dict[str, Any]) -> Runner | None:
    try:
        return open_model(model, **loading)
    except UnknownModelError:
        if model is None:
            return None  # requests will name theirs
        raise


def _open_page(url: str) -> None:
    """With no display, the browser that Python finds would take over this terminal."""
    url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")

    def open_page() -> None:
        if not any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))) or not webbrowser.open(url):
            say(f"No browser could be opened. Go to {url}")

    threading.Thread(target=open_page, daemon=True).start()


def run_server(model: str | None, flags: Flags, loading: dict[str, Any], defaults: Defaults, opens_page: bool) -> None:
    access = flags.access()
    with closing(listen(flags.host, flags.port, bool(access.keys))) as listener:
        unserved = [_first_model(model, loading)]  # so that no variable keeps it in memory once it is let go
        start_logging()
        logging.getLogger("colibri_client").setLevel(logging.DEBUG if flags.verbose else logging.INFO)
        each = LoadOptions(**{key: value for key, value in loading.items() if key != "yes"}, parallel=flags.parallel)

        if opens_page:  # its request waits in the socket's queue until we are ready
            _open_page(url_of(listener))

        async def main() -> bool:
            state = ServerState(ModelPool(each, unserved.pop()), defaults, flags.parallel + flags.queue)
            app = build_app(state, access, Dashboard(state).routes())
            return await serve(listener, app, state.pool)

        if uvloop.run(main()):
            raise click.exceptions.Exit(130)
