"""The routes with which ollama's clients find their models, and let them go."""

import hashlib

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from colibri_client.api.bodies import convert, parse_fields
from colibri_client.api.catalogue import Catalogue, ListedModel
from colibri_client.api.generation_request import Json
from colibri_client.api.handler import GenerationHandler, MakeWriter, ServerState
from colibri_client.api.model_pool import LATEST_TAG
from colibri_client.api.ollama.requests import GenerateBody, OllamaChatBody
from colibri_client.api.ollama.writers import ChatWriter, GenerateWriter
from colibri_client.api.response_stream import ResponseStream
from colibri_client.api.shared_fields import Body
from colibrid.ipc import protocol

# Clients choose features by this, and refuse an old server. So it is the release of ollama whose routes we follow.
PROTOCOL_VERSION = "0.13.0"
_NEVER = "2262-01-01T00:00:00Z"  # The daemon keeps a model until the memory is needed.


class _Show(Struct):
    model: str = ""
    name: str = ""  # older clients' word for it


def _details(info: protocol.ModelInfo) -> Json:
    unknown = dict.fromkeys(("parent_model", "format", "parameter_size"), "")
    return unknown | {"family": info.family, "families": [info.family], "quantization_level": info.quant}


def _entry(info: protocol.ModelInfo) -> Json:
    name = info.name if ":" in info.name else info.name + LATEST_TAG
    digest = hashlib.sha256(repr((info.path, info.size_bytes)).encode()).hexdigest()  # only to tell models apart
    return {"name": name, "model": name, "size": info.size_bytes, "digest": digest, "details": _details(info)}


class _Handler(GenerationHandler):
    async def _answer(self, body: Body, make_writer: MakeWriter, caller: str, response: ResponseStream) -> None:
        """A request with no prompt and a `keep_alive` of 0 unloads the model, so it must not load it first."""
        if body.idle_seconds() != 0 or len(await self._state.prepare(body.to_requests)) > 0:
            return await super()._answer(body, make_writer, caller, response)
        name = await self._state.pool.name_of(body.model)
        self._state.pool.unload_if_idle(name)
        writer = ChatWriter if isinstance(body, OllamaChatBody) else GenerateWriter
        return await response.end_with(writer(name, []).whole([]) | {"done_reason": "unload"})


class _Pages:
    def __init__(self, state: ServerState, catalogue: Catalogue) -> None:
        self._state = state
        self._catalogue = catalogue

    async def version(self, _: Request) -> Response:
        return JSONResponse({"version": PROTOCOL_VERSION})

    async def tags(self, _: Request) -> Response:
        modified = {"modified_at": self._catalogue.started.isoformat()}
        return JSONResponse({"models": [_entry(info) | modified for info, _ in await self._catalogue.all()]})

    async def running(self, _: Request) -> Response:
        """Those of which the daemon holds something in memory."""
        models = []
        for info, context in await self._catalogue.all():
            if info.ram_bytes:
                sizes = {"size": info.ram_bytes, "size_vram": None if info.gpu_layers else 0}  # not counted by model
                models.append(_entry(info) | sizes | {"expires_at": _NEVER, "context_length": context})
        return JSONResponse({"models": models})

    async def show(self, request: Request) -> Response:
        text = await self._state.uploads.read(request)
        with self._state.queue_slot():
            body = await self._state.prepare(lambda: convert(parse_fields(text), _Show, "the request"))
            return JSONResponse(await self._described(await self._catalogue.find(body.model or body.name)))

    async def _described(self, model: ListedModel) -> Json:
        info = model.info
        can = await self._catalogue.capabilities(info.name)
        capabilities = {
            "completion": info.task == "generation",
            "embedding": info.task == "embedding",
            "tools": info.task == "generation" and can.calls_tools,
            "thinking": info.task == "generation" and can.reasons,
            "insert": info.task == "generation" and can.fills_middle,
            "vision": await self._catalogue.sees_images(info.name),
        }
        facts: Json = {"general.architecture": info.family, "general.basename": info.name}
        if model.context:
            facts[f"{info.family}.context_length"] = model.context
        return {
            "modified_at": self._catalogue.started.isoformat(),
            "template": can.template,
            "details": _details(info),
            "model_info": facts,
            "capabilities": [name for name, has in capabilities.items() if has],
        }


def ollama_routes(state: ServerState, catalogue: Catalogue) -> list[Route]:
    pages = _Pages(state, catalogue)
    return [
        Route("/api/chat", _Handler(state, OllamaChatBody), methods=["POST"]),
        Route("/api/generate", _Handler(state, GenerateBody), methods=["POST"]),
        Route("/api/version", pages.version),
        Route("/api/tags", pages.tags),
        Route("/api/ps", pages.running),
        Route("/api/show", pages.show, methods=["POST"]),
    ]
