"""Every route but the dashboard's."""

import logging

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
from colibri_client.api.catalogue import Catalogue, ListedModel
from colibri_client.api.embedding_routes import embedding_routes
from colibri_client.api.endpoints import GENERATING
from colibri_client.api.errors import ApiError, api_error_for
from colibri_client.api.generation_request import Json
from colibri_client.api.handler import GenerationHandler, ServerState
from colibri_client.api.llama_server.routes import llama_server_routes
from colibri_client.api.ollama.routes import ollama_routes
from colibri_client.api.responses.routes import responses_routes
from colibrid.common.errors import ColibriError

log = logging.getLogger(__name__)

_ANSWERS = "It answers POST /v1/chat/completions, /v1/responses, /v1/messages and /api/chat, among others"


class _Pages:
    def __init__(self, state: ServerState, catalogue: Catalogue) -> None:
        self._state = state
        self._catalogue = catalogue

    def _described(self, model: ListedModel) -> Json:
        """With OpenAI's fields and Anthropic's, and the context under each name that clients read."""
        name = model.info.name
        started = self._catalogue.started
        openai = {"object": "model", "created": int(started.timestamp()), "owned_by": "colibrid"}
        anthropic = {"type": "model", "display_name": name, "created_at": started.isoformat()}
        context = dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), model.context)
        return {"id": name, **openai, **anthropic, **context, "task": model.info.task}

    async def health(self, _: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(self, _: Request) -> Response:
        return Response(await self._state.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def models(self, _: Request) -> Response:
        models = list(map(self._described, await self._catalogue.all()))
        return JSONResponse({"object": "list", "data": models, "has_more": False})

    async def model(self, request: Request) -> Response:
        return JSONResponse(self._described(await self._catalogue.find(request.path_params["name"])))

    async def count_tokens(self, request: Request) -> Response:
        async with self._state.prompt(request, MessageBody) as (_, tokens):
            return JSONResponse({"input_tokens": len(tokens)})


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
    catalogue = Catalogue(state.pool)
    pages = _Pages(state, catalogue)
    routes = [
        *responses_routes(state),
        *ollama_routes(state, catalogue),
        *llama_server_routes(state, catalogue),
        *embedding_routes(state),
        Route("/v1/messages/count_tokens", pages.count_tokens, methods=["POST"]),
        Route("/v1/models", pages.models),
        Route("/v1/models/{name:path}", pages.model),
        Route("/health", pages.health),
        Route("/metrics", pages.metrics),
        *more_routes,
    ]
    for path in GENERATING.keys() - {route.path for route in routes}:  # those that need no handler of their own
        routes.append(Route(path, GenerationHandler(state, GENERATING[path]), methods=["POST"]))
    failures = (HTTPException, ClientDisconnect, ApiError, ColibriError)
    guarded = AccessMiddleware(Starlette(routes=routes, exception_handlers=dict.fromkeys(failures, _refuse)), access)
    return CORSMiddleware(
        guarded, list(access.origins), ["GET", "POST", "DELETE"], ["*"], expose_headers=["Retry-After"]
    )
