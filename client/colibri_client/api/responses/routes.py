"""Making a response that may go on from a stored one, and reading and deleting those."""

import functools

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from colibri_client.api.access import caller_of
from colibri_client.api.errors import ApiError
from colibri_client.api.generation_request import Choice, ResponseWriter
from colibri_client.api.handler import GenerationHandler, MakeWriter, ServerState
from colibri_client.api.responses.requests import ResponsesBody
from colibri_client.api.responses.store import ResponseStore
from colibri_client.api.shared_fields import Body, parse_request
from colibri_client.engine.runner import Runner


class _Handler(GenerationHandler):
    def __init__(self, state: ServerState) -> None:
        super().__init__(state, ResponsesBody)
        self._store = ResponseStore()

    def _read(self, text: bytes, caller: str) -> tuple[Body, MakeWriter]:
        body = parse_request(text, ResponsesBody)
        items = self._store.conversation(caller, body.previous_response_id, body.items)

        def make_writer(runner: Runner, choices: list[Choice]) -> ResponseWriter:
            writer = body.writer(runner, choices)
            if body.store:
                writer.on_end = functools.partial(self._store.add, caller, items)
            return writer

        return replace(body, input=items, previous_response_id=None), make_writer

    async def get(self, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError(400, "a stored response can't be streamed. Leave out stream")
        stored = self._store.response(caller_of(request.scope), request.path_params["id"])
        return Response(stored, media_type="application/json")

    async def delete(self, request: Request) -> Response:
        self._store.delete(caller_of(request.scope), request.path_params["id"])
        return JSONResponse({"id": request.path_params["id"], "object": "response", "deleted": True})


def responses_routes(state: ServerState) -> list[Route]:
    handler = _Handler(state)
    return [
        Route("/v1/responses", handler, methods=["POST"]),
        Route("/v1/responses/{id}", handler.get),
        Route("/v1/responses/{id}", handler.delete, methods=["DELETE"]),
    ]
