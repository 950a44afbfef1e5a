"""The routes for embeddings and reranking. Requests take turns on their model's thread, a batch at a time."""

import asyncio
import functools
import logging
import threading
import time

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from colibri_client.api.bodies import parse_fields
from colibri_client.api.embedding_requests import Computed, PoolingBody, as_list
from colibri_client.api.endpoints import POOLING
from colibri_client.api.errors import api_error_for
from colibri_client.api.handler import ServerState
from colibri_client.api.model_thread import ModelThread
from colibri_client.embedding.batches import pool_batch
from colibri_client.embedding.inputs import Input
from colibri_client.embedding.pooling import Vector
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import Report

log = logging.getLogger(__name__)

_CLIENT_LEFT = 499


async def _pool_all(runner: Runner, thread: ModelThread, inputs: list[Input]) -> list[Vector]:
    """Cancelling it also ends the pass that is running."""
    is_abandoned = threading.Event()

    def check() -> None:
        if is_abandoned.is_set():
            raise ClientDisconnect

    vectors: list[Vector] = []
    try:
        while len(vectors) < len(inputs):
            batch = thread.call(functools.partial(pool_batch, runner, inputs, len(vectors), check))
            vectors += await asyncio.wrap_future(batch)
    except Exception as error:
        raise api_error_for(error, 503) from error  # the request has been checked, so it is not at fault
    finally:
        is_abandoned.set()
    return vectors


async def _answer(state: ServerState, kind: type[PoolingBody], text: bytes) -> bytes:
    started = time.monotonic_ns()
    body = await state.prepare(lambda: kind.parse(parse_fields(text)))
    async with state.pool.use(body.model, body.task, body.idle_seconds()) as (runner, thread):
        loaded = time.monotonic_ns()
        inputs = await state.prepare(lambda: body.inputs(runner))
        vectors = await _pool_all(runner, thread, inputs)
    computed = Computed(inputs, vectors, loaded - started, time.monotonic_ns() - started)
    state.metrics.count(runner.name, Report(prompt_tokens=computed.tokens))
    log.info("%s: %d inputs of %d tokens in %.2f s", runner.name, len(inputs), computed.tokens, computed.total_ns / 1e9)
    return await state.prepare(lambda: msgspec.json.encode(body.response(runner, computed), enc_hook=as_list))


async def _unless_client_leaves(request: Request, answering: asyncio.Task[bytes]) -> bytes:
    leaving = asyncio.ensure_future(request.receive())  # after the body, the only message is that it has left
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        return answering.result()
    finally:
        answering.cancel()
        leaving.cancel()


async def _respond(state: ServerState, path: str, request: Request) -> Response:
    status = _CLIENT_LEFT
    try:
        text = await state.uploads.read(request)  # first, so a stalled one takes no place
        with state.queue_slot():
            answer = await _unless_client_leaves(request, asyncio.create_task(_answer(state, POOLING[path], text)))
        status = 200
        return Response(answer, media_type="application/json")
    except ClientDisconnect:
        return Response(status_code=_CLIENT_LEFT)
    except Exception as error:
        api_error = api_error_for(error)
        status = api_error.status
        raise api_error from error
    finally:
        state.metrics.requests.labels(path, status).inc()


def embedding_routes(state: ServerState) -> list[Route]:
    return [Route(path, functools.partial(_respond, state, path), methods=["POST"]) for path in POOLING]
