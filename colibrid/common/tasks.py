"""What a model is for. Each does one task."""

from typing import Literal

from colibrid.common.errors import ColibriError

Task = Literal["generation", "embedding", "reranking"]

KINDS: dict[Task, str] = {
    "generation": "a model that generates text",
    "embedding": "an embedding model",
    "reranking": "a reranking model",
}
_USES: dict[Task, str] = {
    "generation": "chats and completions",
    "embedding": "POST /v1/embeddings and /api/embed",
    "reranking": "POST /v1/rerank",
}


def require_task(model: str, task: Task, wanted: Task) -> None:
    if task != wanted:
        raise ColibriError(
            f"{model} is {KINDS[task]}, for {_USES[task]}. Name {KINDS[wanted]}: `colibrid list` shows yours"
        )
