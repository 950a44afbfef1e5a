"""llama-server's request for the text between a prefix and a suffix, and its answer."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from colibri_client.api.generation_request import Choice, GenerationRequest, Json, ResponseWriter
from colibri_client.api.shared_fields import Body
from colibri_client.chat.infill import Infill, SourceFile
from colibri_client.engine.runner import Runner
from colibri_client.generation.infill import MAX_CANDIDATES
from colibri_client.generation.report import FullPiece, Report, joined
from colibrid.common.errors import ColibriError

_EDITORS_SAMPLERS = ["top_k", "top_p", "infill"]  # as llama.vim and llama.vscode send them


class _ExtraFile(Struct):
    text: str
    filename: str = "other"


class InfillBody(Body, kw_only=True):
    input_prefix: str
    input_suffix: str
    input_extra: list[_ExtraFile] = field(default_factory=list)
    prompt: str = ""  # goes on from the prefix
    samplers: list[str] = field(default_factory=list)
    n_indent: Annotated[int, Meta(ge=0)] = 0
    t_max_predict_ms: float = 0
    response_fields: Annotated[list[str], Meta(max_length=256)] = field(default_factory=list)

    def to_requests(self) -> list[GenerationRequest]:
        limits = {"indent": self.n_indent, "seconds": max(self.t_max_predict_ms, 0) / 1000}
        options = self.options() | {"raw": True, "line_limits": limits}
        if self.n_predict == 0:  # The prompt is only to be cached.
            options["max_tokens"] = 1
        if self.samplers == _EDITORS_SAMPLERS:
            if options["grammar"]:
                raise ColibriError("the infill sampler may end the text anywhere, so it can't go with a format")
            if self.top_k is not None and not 0 < self.top_k <= MAX_CANDIDATES:
                raise ColibriError(f"with the infill sampler, top_k must be from 1 to {MAX_CANDIDATES}")
            sampler = {name: options[name] for name in ("top_k", "top_p") if options[name] is not None}
            options |= {"infill_sampler": sampler, "temperature": 1, "top_p": 1, "min_p": 0}
        elif self.samplers:
            raise ColibriError(f"samplers can only be {_EDITORS_SAMPLERS}. Leave it out")
        files = [SourceFile(each.filename, each.text) for each in self.input_extra]
        return [
            GenerationRequest(options, raw_prompt=Infill(self.input_prefix + self.prompt, self.input_suffix, files))
        ]

    def writer(self, runner: Runner, choices: list[Choice]) -> ResponseWriter:
        return _Writer(runner.name, choices[0].report, self.response_fields, shows_text=self.n_predict != 0)


def _timings(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0,
        f"{name}_per_second": tokens / seconds if seconds else 0,
    }


def _at(whole: Json, path: str) -> Any:
    value: Any = whole
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value


class _Writer(ResponseWriter):
    def __init__(self, model: str, report: Report, paths: list[str], shows_text: bool) -> None:
        """With `paths`, such as "timings/prompt_n", the last object has only those values."""
        self._model = model
        self._report = report
        self._paths = paths
        self._shows_text = shows_text

    def _last(self, text: str, piece: FullPiece) -> Json:
        report = self._report
        prompt = _timings("prompt", report.prompt_tokens - report.cached_tokens, report.prefill_seconds)
        predicted = _timings("predicted", report.decoded_tokens, report.decode_seconds)
        whole = {
            "content": text if self._shows_text else "",
            "model": self._model,
            "stop": True,
            "stop_type": "limit" if piece.finish_reason == "length" else "word" if piece.stop_string else "eos",
            "stopping_word": piece.stop_string or "",
            "truncated": False,
            "tokens_evaluated": report.prompt_tokens,
            "tokens_predicted": report.sampled_tokens,
            "tokens_cached": report.prompt_tokens + report.decoded_tokens,
            "timings": {"cache_n": report.cached_tokens, **prompt, **predicted},
        }
        chosen = {path: value for path in self._paths if (value := _at(whole, path)) is not None}
        return chosen if self._paths else whole

    def events(self, choice: int, piece: FullPiece) -> Iterator[Json]:
        if piece.text and self._shows_text:
            yield {"content": piece.text, "stop": False}
        if piece.finish_reason:
            yield self._last("", piece)

    def whole(self, answers: list[list[FullPiece]]) -> Json:
        piece = joined(answers[0])
        return self._last(piece.text, piece)
