"""What the page loads, and what it asks for several times a second. These routes are its own, and no API."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from colibri_client.api.handler import ServerState
from colibri_client.atlas.affinity import affinities
from colibri_client.dashboard.last_minute import LastMinute, Sample
from colibri_client.engine.node_views import add_snapshot, add_status
from colibri_client.engine.runner import Runner
from colibri_kernels.cpu.backends import choose_backend
from colibrid.common.errors import ColibriError
from colibrid.common.machine import cpu_name, total_memory
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection, connect

A = TypeVar("A", bound=protocol.Message)

PATIENCE_SECONDS = 3
SAMPLE_SECONDS = 1
POLL_SECONDS = 0.005
_SILENT = f"it has not answered in {PATIENCE_SECONDS} s"
_NOTHING: dict[str, Any] = dict.fromkeys(("status", "model", "snapshot", "problem"))
_FILES = {path.name: path for path in Path(__file__).with_name("files").iterdir()}
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
# Should a model's text ever pass for markup, it could still run nothing and call nobody.
_POLICY = (
    "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "object-src 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), headers=_HEADERS, media_type="application/json")


class Dashboard:
    def __init__(self, server: ServerState) -> None:
        self._server = server
        self._connection: Connection | None = None
        self._thread = ThreadPoolExecutor(1, "colibri-dashboard")  # the connection's
        self._last_minute = LastMinute()
        self._sampling: asyncio.Task[None] | None = None
        cpu = {"cpu": cpu_name(), "threads": server.pool.threads, "kernels": choose_backend().name}
        self._hardware = cpu | {"memory_bytes": total_memory()}

    def routes(self) -> list[Route]:
        return [
            Route("/", self._file),
            Route("/dashboard/files/{name}", self._file),
            Route("/dashboard/state", self._state),
            Route("/dashboard/atlas", self._atlas),
        ]

    async def _file(self, request: Request) -> Response:
        path = _FILES.get(request.path_params.get("name", "index.html"))
        if not path:
            raise HTTPException(404)
        return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES.get(path.suffix))

    def _ask(self, request: protocol.Request, kind: type[A]) -> A:
        """Looking starts no daemon. It gives up on one that hangs, which would keep the server from exiting."""
        if self._connection is None or not self._connection.is_alive:
            self._connection = connect(self._server.pool.socket)
        asked = self._connection.send(request)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not isinstance(response := self._connection.poll(asked), kind):
            if time.monotonic() > deadline:
                raise ColibriError(_SILENT)
            time.sleep(POLL_SECONDS)
        return response

    def _look(self, wanted: str, has_experts: bool) -> dict[str, Any]:
        found = dict(_NOTHING)
        try:
            found["status"] = status = self._ask(protocol.GetStatus(), protocol.Status)
            names = [model.name for model in status.models if model.task == "generation"]
            found["model"] = next((name for name in (wanted, self._server.pool.default, *names) if name in names), None)
            if found["model"] and has_experts:
                found["snapshot"] = self._ask(protocol.GetSnapshot(found["model"]), protocol.Snapshot)
            runner = self._loaded(found["model"])
            for view in runner.engine.look_at_others(has_experts) if runner else ():
                add_status(status, found["model"], view)
                if view.snapshot:
                    add_snapshot(found["snapshot"], view.snapshot)
        except ColibriError as error:
            found["problem"] = str(error)
        return found

    async def _look_in_time(self, wanted: str = "", has_experts: bool = False) -> dict[str, Any]:
        looking = asyncio.wrap_future(self._thread.submit(self._look, wanted, has_experts))
        try:
            # Python 3.11's `wait_for` can swallow a cancellation, and sampling would then keep the server from exiting.
            async with asyncio.timeout(PATIENCE_SECONDS):
                return await looking
        except TimeoutError:
            return _NOTHING | {"problem": _SILENT}

    async def _keep_sampling(self) -> None:
        while True:
            status = (await self._look_in_time())["status"]
            bytes_read = sum(drive.bytes_read for drive in status.drives) if status else None
            self._last_minute.add(Sample(time.monotonic(), self._server.recent.tokens, bytes_read))
            await asyncio.sleep(SAMPLE_SECONDS)

    def _loaded(self, model: str) -> Runner | None:
        thread = self._server.pool.loaded.get(model)
        if not thread or not thread.loaded.done() or thread.loaded.exception():
            return None
        return thread.loaded.result()

    async def _state(self, request: Request) -> Response:
        # Only from the first look on, so that a server whose page nobody opens leaves the daemon alone.
        self._sampling = self._sampling or asyncio.create_task(self._keep_sampling())
        query = request.query_params
        found = await self._look_in_time(query.get("model", ""), "experts" in query)
        runner = self._loaded(found["model"])
        found["context_tokens"] = runner.context.tokens if runner else None
        found["answers"] = self._server.recent.stats()
        found["last_minute"] = self._last_minute.rates()
        return _json(found | {"hardware": self._hardware})

    async def _atlas(self, request: Request) -> Response:
        def read() -> dict[str, Any]:
            atlas = self._ask(protocol.ReadAtlas(request.query_params.get("model", "")[:200]), protocol.Atlas)
            topics = [{"name": topic.name, "tokens": topic.tokens} for topic in atlas.topics]
            shares = (affinities(atlas.topics).T * 255).round().astype("u1").tobytes() if topics else b""
            return {"topics": topics, "saved_at": atlas.saved_at, "affinities": shares}

        return _json(await asyncio.wrap_future(self._thread.submit(read)))
