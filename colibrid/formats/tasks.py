"""A model's task, and how long its inputs may be, from its documents alone."""

import msgspec

from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError
from colibrid.common.tasks import Task
from colibrid.formats import sentence_transformers
from colibrid.formats.context import declared_context
from colibrid.formats.families import FAMILIES
from colibrid.formats.families.common.family import Family
from colibrid.formats.sentence_transformers import Documents, Pipeline


class _Typed(msgspec.Struct):
    model_type: str


class _Classified(msgspec.Struct):
    architectures: list[str] | None = None


class _TokenizerConfig(msgspec.Struct):
    model_max_length: float | None = None  # 1e30 stands for none


def _family_of(documents: Documents) -> Family:
    name = parse_json(documents["config.json"], _Typed, "config.json").model_type
    if name not in FAMILIES:
        raise ColibriError(f"config.json: model_type {name!r:.100} is not supported")
    return FAMILIES[name]


def task_of(documents: Documents) -> Task:
    family = _family_of(documents)
    if family.is_encoder:
        architectures = parse_json(documents["config.json"], _Classified, "config.json").architectures or []
        return "reranking" if any(x.endswith("ForSequenceClassification") for x in architectures) else "embedding"
    return "embedding" if family.may_embed and sentence_transformers.has_pooling(documents) else "generation"


def context_of(documents: Documents) -> int | None:
    """None if no document says. An embedding model may have been trained on less than its positions allow."""
    positions = declared_context(documents["config.json"])
    if task_of(documents) == "generation":
        return positions
    name = "tokenizer_config.json"
    trained = (
        sentence_transformers.transformer_module(documents).max_seq_length
        or parse_json(documents.get(name, "{}"), _TokenizerConfig, name).model_max_length
    )
    return min((int(limit) for limit in (positions, trained) if limit and 1 <= limit <= 1 << 31), default=None)


def pipeline_of(documents: Documents) -> Pipeline | None:
    """None for a model that generates text. Refuses whatever we would not honour."""
    match task_of(documents):
        case "embedding":
            return sentence_transformers.embedding_pipeline(documents, is_causal=not _family_of(documents).is_encoder)
        case "reranking":
            return sentence_transformers.reranking_pipeline(documents)
    return None
