"""A model's properties, its tokenizer and its chat template."""

from contextlib import suppress
from importlib.metadata import version
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from colibri_client.api.bodies import convert, parse_fields
from colibri_client.api.catalogue import Catalogue
from colibri_client.api.generation_request import Json
from colibri_client.api.handler import ServerState
from colibri_client.api.openai.requests import ChatBody
from colibri_client.chat.context import CountingLimit
from colibri_client.chat.tools.syntax import without_marks
from colibri_client.engine.runner import Runner
from colibrid.common.errors import ColibriError


def _piece(runner: Runner, token: int) -> str | list[int]:
    """A token's text, or its bytes if they are only part of a character."""
    data = runner.tokenizer.guidance.decode_bytes([token])
    with suppress(UnicodeDecodeError):
        return without_marks(data.decode())
    return list(data)


class _Tokenize(Struct):
    content: str
    model: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def answer(self, runner: Runner) -> Json:
        tokenizer = runner.tokenizer
        limit = CountingLimit.beside(runner.context)
        if self.parse_special:
            tokens = tokenizer.encode_raw(self.content, limit, adds_start=False)
        else:
            tokens = tokenizer.encode_rendered(tokenizer.escape_controls(self.content), limit)
        if self.add_special:
            tokens = tokenizer.with_start(tokens)
        if self.with_pieces:
            return {"tokens": [{"id": token, "piece": _piece(runner, token)} for token in tokens]}
        return {"tokens": tokens}


class _Detokenize(Struct):
    tokens: list[Annotated[int, Meta(ge=0)]]
    model: str = ""

    def answer(self, runner: Runner) -> Json:
        CountingLimit.beside(runner.context).require_fit(len(self.tokens))
        if (last := max(self.tokens, default=0)) >= runner.tokenizer.size:
            raise ColibriError(f"there is no token {last}: the vocabulary has {runner.tokenizer.size}")
        return {"content": runner.tokenizer.decode(self.tokens)}


class _Pages:
    def __init__(self, state: ServerState, catalogue: Catalogue) -> None:
        self._state = state
        self._catalogue = catalogue

    async def _with_tokenizer(self, request: Request, kind: type[_Tokenize | _Detokenize]) -> Response:
        state = self._state
        text = await state.uploads.read(request)
        with state.queue_slot():
            body = await state.prepare(lambda: convert(parse_fields(text), kind, "the request"))
            async with state.pool.use(body.model) as (runner, _):
                answer = await state.prepare(lambda: msgspec.json.encode(body.answer(runner)))
        return Response(answer, media_type="application/json")

    async def tokenize(self, request: Request) -> Response:
        return await self._with_tokenizer(request, _Tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._with_tokenizer(request, _Detokenize)

    async def apply_template(self, request: Request) -> Response:
        async with self._state.prompt(request, ChatBody) as (runner, tokens):
            text = await self._state.prepare(lambda: runner.tokenizer.decode(tokens))
            return JSONResponse({"prompt": text, "token_ids": tokens})

    async def properties(self, request: Request) -> Response:
        with self._state.queue_slot():
            info, context = await self._catalogue.find(request.query_params.get("model", ""))
            can = await self._catalogue.capabilities(info.name)
            sees_images = await self._catalogue.sees_images(info.name)
        return JSONResponse(
            {
                "default_generation_settings": {"n_ctx": context},
                "total_slots": self._state.pool.options.parallel,
                "model_alias": info.name,
                "model_path": info.name,  # where it lies is no business of a caller's
                "modalities": {"vision": sees_images, "audio": False},
                "chat_template": can.template,
                "bos_token": can.named_tokens.get("bos_token", ""),
                "eos_token": can.named_tokens.get("eos_token", ""),
                "build_info": f"colibrid {version('colibrid')}",
            }
        )


def llama_server_routes(state: ServerState, catalogue: Catalogue) -> list[Route]:
    pages = _Pages(state, catalogue)
    return [
        Route("/props", pages.properties),
        Route("/tokenize", pages.tokenize, methods=["POST"]),
        Route("/detokenize", pages.detokenize, methods=["POST"]),
        Route("/apply-template", pages.apply_template, methods=["POST"]),
    ]
