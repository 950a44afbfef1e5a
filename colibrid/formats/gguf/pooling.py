"""From a GGUF's `pooling_type` to the files in which sentence-transformers would say the same."""

from collections.abc import Collection
from pathlib import Path

import msgspec

from colibrid.common.errors import ColibriError
from colibrid.formats.families import FAMILIES
from colibrid.formats.gguf.config import family_of
from colibrid.formats.gguf.header import Metadata
from colibrid.formats.gguf_keys import Keys
from colibrid.formats.sentence_transformers import MODULES, POOLING

_NONE, _RANK = 0, 4
_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
# A GGUF doesn't say whether its model normalises. llama-server and ollama always do.
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def _pooling_type(metadata: Metadata, path: Path) -> int:
    name, architecture = family_of(metadata, path)
    if not (FAMILIES[name].is_encoder or FAMILIES[name].may_embed):
        return _NONE
    keys = Keys(metadata, f"{architecture.name}.", path)
    keys.require("pooling_type", (_NONE, *_MODES, _RANK))
    return keys.get("pooling_type", int, _NONE)


def refuse_reranker(metadata: Metadata, tensors: Collection[str], path: Path) -> None:
    """llama.cpp's converter leaves BERT's pooler out, so such a file can't even give its model's scores."""
    if _pooling_type(metadata, path) == _RANK or any(name.startswith("cls.") for name in tensors):
        raise ColibriError(
            f"{path} is a reranker or a classifier, which is not supported as a GGUF. "
            "A BERT reranker runs from its original repository: `colibrid pull` that"
        )


def pooling_documents(metadata: Metadata, path: Path) -> dict[str, str]:
    """There are none for a file that names no pooling."""
    mode = _MODES.get(_pooling_type(metadata, path))
    if mode is None:
        return {}
    modules = [{"type": f"sentence_transformers.models.{name}", "path": folder} for name, folder in _MODULES.items()]
    documents = {MODULES: modules, POOLING: {"pooling_mode": mode}}
    return {file: msgspec.json.encode(value).decode() for file, value in documents.items()}
