"""Every route but the dashboard's."""

import logging
from datetime import UTC, datetime

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from colibri_client.api.access import AccessMiddleware, AccessPolicy
from colibri_client.api.anthropic.requests import MessageBody
from colibri_client.api.endpoints import GENERATING
from colibri_client.api.errors import ApiError, api_error_for
from colibri_client.api.generation_request import Json
from colibri_client.api.handler import GenerationHandler, ServerState
from colibri_client.api.openai.requests import ChatBody
from colibri_client.api.responses.routes import responses_routes
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol

log = logging.getLogger(__name__)

_ANSWERS = "It answers POST /v1/chat/completions, /v1/responses, /v1/messages and /api/chat, among others"


class _Pages:
    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._started = datetime.now(UTC).replace(microsecond=0)

    def _described(self, name: str) -> Json:
        """With the fields of both protocols."""
        openai = {"object": "model", "created": int(self._started.timestamp()), "owned_by": "colibrid"}
        return {"id": name, **openai, "type": "model", "display_name": name, "created_at": self._started.isoformat()}

    async def health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(self, _: Request) -> Response:
        return Response(await self._state.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def models(self, _: Request) -> Response:
        status = await self._state.pool.ask(protocol.GetStatus(), protocol.Status)
        names = sorted((model.name for model in status.models), key=lambda name: name != self._state.pool.default)
        return JSONResponse({"object": "list", "data": list(map(self._described, names)), "has_more": False})

    async def model(self, request: Request) -> Response:
        return JSONResponse(self._described(await self._state.pool.name_of(request.path_params["name"])))

    async def count_tokens(self, request: Request) -> Response:
        async with self._state.prompt(request, MessageBody) as (_, tokens):
            return JSONResponse({"input_tokens": len(tokens)})

    async def apply_template(self, request: Request) -> Response:
        async with self._state.prompt(request, ChatBody) as (runner, tokens):
            text = await self._state.prepare(lambda: runner.tokenizer.decode(tokens))
            return JSONResponse({"prompt": text, "token_ids": tokens})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, f"this server has no {request.method} {request.scope['path']!r:.100}. {_ANSWERS}"
        )
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "the request was cut short")
    api_error = api_error_for(error)
    path = request.scope["path"]
    log.info("%.100r: %d, %.500r", path, api_error.status, str(api_error))
    return api_error.response(path)


def build_app(state: ServerState, access: AccessPolicy, more_routes: list[Route]) -> ASGIApp:
    pages = _Pages(state)
    routes = [
        *responses_routes(state),  # first, since its handler knows stored responses
        *(Route(path, GenerationHandler(state, kind), methods=["POST"]) for path, kind in GENERATING.items()),
        Route("/v1/messages/count_tokens", pages.count_tokens, methods=["POST"]),
        Route("/apply-template", pages.apply_template, methods=["POST"]),
        Route("/v1/models", pages.models),
        Route("/v1/models/{name:path}", pages.model),
        Route("/health", pages.health),
        Route("/metrics", pages.metrics),
        *more_routes,
    ]
    failures = (HTTPException, ClientDisconnect, ApiError, ColibriError)
    guarded = AccessMiddleware(Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, _refuse)), access)
    return CORSMiddleware(
        guarded, list(access.origins), ["GET", "POST", "DELETE"], ["*"], expose_headers=["Retry-After"]
    )
