"""An MTP head in a GGUF of its own, `mtp-*.gguf`: which model it belongs to, and whether it fits."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from colibrid.common.errors import ColibriError, DownloadError
from colibrid.common.os_errors import explain
from colibrid.formats.families import FAMILIES
from colibrid.formats.gguf.files import SUFFIX, split_names
from colibrid.formats.gguf.header import Header
from colibrid.formats.gguf.model import assemble, with_head
from colibrid.formats.gguf.quant_names import quant_name_of
from colibrid.formats.manifest import FileStamp, Manifest

PREFIX = "mtp-"
MAX_TRIED = 8

# The converter puts a size such as 128x9.4B in a model's name, and none in its head's.
_SIZE_LABEL = re.compile(r"-(\d+x)?[\d.]+[KMBT](-A[\d.]+[MBT])?(?=-|$)", re.ASCII | re.IGNORECASE)
_SHARED_KEYS = (
    *("embedding_length", "expert_count", "expert_used_count", "expert_feed_forward_length"),
    *("attention.head_count", "attention.kv_lora_rank", "rope.dimension_count", "rope.freq_base"),
)


class Pairing(NamedTuple):
    manifest: Manifest
    head_files: list[str]  # as they were given. Empty if no head belongs and fits


def _is_head(name: str) -> bool:
    name = Path(name).name.lower()
    return name.startswith(PREFIX) and name.endswith(SUFFIX)


def heads_beside(path: Path) -> dict[str, FileStamp]:
    stamps = {}
    own = split_names(path.name)
    with suppress(OSError):  # a folder may let us read a file, and not list it
        for file in sorted(path.parent.iterdir()):
            if _is_head(file.name) and file.name not in own and file.name.isprintable() and file.is_file():
                stamps[file.name] = FileStamp.of(file.stat())
    return stamps


def letters_of(name: object) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) if isinstance(name, str) else ""


def _is_named_after(head: str, model: str) -> bool:
    names = (quant_name_of(head).model[len(PREFIX) :], quant_name_of(model).model)
    return len({letters_of(_SIZE_LABEL.sub("", each)) for each in names}) == 1


def _in_order_of_trial(names: Iterable[str], model: str) -> list[str]:
    """A head of 8 bits drafts as well as a larger one. With fewer bits, more of its drafts are wrong."""

    def rank(name: str) -> tuple[bool, bool, int, str]:
        bits = quant_name_of(name).bits or 8
        return not _is_named_after(name, model), bits < 8, abs(bits - 8), name

    firsts = set()
    for name in filter(_is_head, names):
        with suppress(ColibriError):
            firsts.add(split_names(name)[0])
    return sorted(firsts, key=rank)[:MAX_TRIED]


def _require_same_model(model: Header, head: Header) -> None:
    architecture = model.metadata["general.architecture"]
    for key in ("general.architecture", *(f"{architecture}.{each}" for each in _SHARED_KEYS)):
        ours, theirs = model.metadata.get(key), head.metadata.get(key)
        if ours != theirs:
            raise ColibriError(f"its {key} is {theirs!r:.100}, and the model's is {ours!r:.100}")
    if model.metadata.get("tokenizer.ggml.tokens") != head.metadata.get("tokenizer.ggml.tokens"):
        raise ColibriError("its vocabulary is not the model's")


def pair(headers: list[Header], names: Iterable[str], read: Callable[[str], Header]) -> Pairing:
    """The manifest of the model in `headers`, with the best of the heads among `names` that belong to it and fit.

    A head belongs if the files' names, or the names in their headers, agree. A model runs without one, so a head that
    belongs and can't be used is only a warning.
    """
    manifest = assemble(headers)
    if manifest.mtp_layer is not None or not FAMILIES[manifest.family].has_mtp:
        return Pairing(manifest, [])
    model = headers[0]
    title = letters_of(model.metadata.get("general.name"))
    for name in _in_order_of_trial(names, model.path.name):
        belongs = _is_named_after(name, model.path.name)
        try:
            head = [read(each) for each in split_names(name)]
            belongs = belongs or (bool(title) and title == letters_of(head[0].metadata.get("general.name")))
            if belongs:
                _require_same_model(model, head[0])
                return Pairing(with_head(manifest, headers, head), split_names(name))
        except DownloadError:
            raise
        except (ColibriError, OSError) as error:
            if belongs:
                manifest.warnings.append(f"the MTP head {name} is not used: {explain(error)}")
    return Pairing(manifest, [])
