"""What the requests for embeddings and reranking share. Each protocol's folder has its own body."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, NamedTuple, Self

import msgspec

from colibri_client.api.bodies import convert
from colibri_client.api.generation_request import Json
from colibri_client.api.unsupported_fields import IdleValues, check_other_fields
from colibri_client.embedding.inputs import Input
from colibri_client.embedding.pooling import Vector, normalised
from colibri_client.engine.runner import Runner
from colibrid.common.errors import ColibriError
from colibrid.common.tasks import Task

Positive = Annotated[int, msgspec.Meta(gt=0)]

MAX_INPUTS = 1 << 15
MAX_VALUES = 1 << 24  # of all embeddings together. As JSON, that is some 350 MB
# Fields of vLLM, llama-server, TEI, Cohere, Jina and Voyage, each with the values at which it changes nothing.
_UNSUPPORTED: IdleValues = {
    **dict.fromkeys(("embd_normalize", "normalize", "normalized", "pooling", "use_activation", "raw_scores"), ()),
    **dict.fromkeys(("output_dimension", "max_tokens_per_doc", "max_chunks_per_doc", "top_k", "messages"), ()),
    **dict.fromkeys(("prompt_name", "input_type", "task", "instruction"), ("",)),
    **dict.fromkeys(("truncate", "truncation", "late_chunking"), (False,)),
    **dict.fromkeys(("output_dtype", "embedding_type", "embed_dtype"), ("float", "float32")),
    "add_special_tokens": (True,),
    "endianness": ("little", "native"),
    "truncation_direction": ("right", "Right"),
    "rank_fields": (["text"],),
}


class Computed(NamedTuple):
    inputs: list[Input]
    vectors: list[Vector]  # pooled, one for each input
    load_ns: int = 0
    total_ns: int = 0

    @property
    def tokens(self) -> int:
        return sum(len(each.tokens) for each in self.inputs)

    @property
    def usage(self) -> Json:
        return dict.fromkeys(("prompt_tokens", "total_tokens"), self.tokens)


class PoolingBody(msgspec.Struct, kw_only=True):
    task: ClassVar[Task]
    model: str = ""

    @classmethod
    def parse(cls, fields: Mapping[str, object]) -> Self:
        given = {name: value for name, value in fields.items() if value is not None}
        unsupported = {name: idle for name, idle in _UNSUPPORTED.items() if name not in cls.__struct_fields__}
        check_other_fields(given, cls.__struct_fields__, unsupported)
        return convert(given, cls, "the request")

    def idle_seconds(self) -> float | None:
        """How long the model should stay loaded afterwards, if the request says."""
        return None

    def inputs(self, runner: Runner) -> list[Input]:
        """Check the request against the model, and tokenize it."""
        raise NotImplementedError

    def response(self, runner: Runner, computed: Computed) -> Json:
        """Vectors are left as arrays, which `as_list` makes JSON of."""
        raise NotImplementedError


def as_list(vector: Vector) -> list[float]:
    """A hook for msgspec. Being Python, it lets other threads run while a long response is encoded."""
    return list(vector.tolist())


def require_few(inputs: int, most: int = MAX_INPUTS) -> None:
    if inputs > most:
        raise ColibriError(f"the request has {inputs} inputs, and the limit is {most}. Send them in several requests")


class EmbeddingBody(PoolingBody, kw_only=True):
    task: ClassVar[Task] = "embedding"
    dimensions: Positive | None = None

    def _check(self, runner: Runner, inputs: int) -> None:
        runner.require_task(self.task)
        assert runner.pipeline
        width = runner.engine.output_width * len(runner.pipeline.pooling)
        if self.dimensions and self.dimensions > width:
            raise ColibriError(f"dimensions can't be {self.dimensions}: the embeddings of {runner.name} have {width}")
        require_few(inputs, min(MAX_INPUTS, MAX_VALUES // width))

    def _embeddings(self, computed: Computed, normalises: bool) -> list[Vector]:
        shortened = [vector[: self.dimensions] for vector in computed.vectors]
        return list(map(normalised, shortened)) if normalises else shortened
