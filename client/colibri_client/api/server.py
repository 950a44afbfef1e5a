"""The server's life: its socket, its signals, and what it tells systemd."""

import asyncio
import ipaddress
import logging
import signal
import socket
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from colibri_client.api.connections import TimedConnection
from colibri_client.api.model_pool import CLOSE_SECONDS, ModelPool
from colibrid.common.errors import ColibriError
from colibrid.common.systemd import feed_watchdog, notify

log = logging.getLogger(__name__)


def listen(host: str, port: int, has_key: bool) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not has_key and not ipaddress.ip_address(address[0]).is_loopback:
            raise ColibriError(
                f"other machines could reach {host}, so it needs a key. Set COLIBRI_API_KEY or --api-key"
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise ColibriError(f"can't listen on {host}, port {port}: {reason}. Choose with --host and --port") from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, pool: ModelPool) -> None:
        super().__init__(config)
        self._pool = pool
        self.was_interrupted = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would die of the signal afterwards."""
        self.should_exit = True
        self.was_interrupted = sig == signal.SIGINT

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        served = self._pool.first_name or "the registered models"
        url = url_of(sockets[0])
        log.info("Serving %s at %s/v1, and the dashboard at %s", served, url, url)
        notify("READY=1")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        notify("STOPPING=1")
        await asyncio.gather(self._pool.close(), super().shutdown(sockets))


async def serve(listener: socket.socket, app: ASGIApp, pool: ModelPool) -> bool:
    """Until a signal. Returns whether that was Ctrl-C."""
    config = uvicorn.Config(
        app,
        http=TimedConnection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=CLOSE_SECONDS,
    )
    # We do that on purpose, to a client that has left or whose answer has failed.
    logging.getLogger("uvicorn.error").addFilter(lambda record: "returned without" not in record.getMessage())
    server = _Server(config, pool)
    watchdog = asyncio.create_task(feed_watchdog())
    await server.serve([listener])
    watchdog.cancel()
    return server.was_interrupted
