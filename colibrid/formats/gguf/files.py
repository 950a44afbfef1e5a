"""Which files make up a GGUF model."""

import re
from pathlib import Path

from colibrid.common.errors import ColibriError
from colibrid.formats.gguf.header import MAGIC

SUFFIX = ".gguf"
MAX_SPLITS = 1024

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.ASCII | re.DOTALL)
# Repositories keep these beside their models. "imatrix" after a quantisation says how a model was made.
_COMPANION = re.compile(r"^\.|mmproj|^imatrix|^(?!.*[-_.]I?Q\d).*imatrix\.gguf$|^mtp-", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """It goes by the suffix or the magic number, since ollama's blobs have no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == SUFFIX or file.read(len(MAGIC)) == MAGIC


def stem_of(name: str) -> str:
    match = _SPLIT.fullmatch(name)
    return match[1] if match else re.sub(r"(?i)\.gguf$", "", name)


def split_names(name: str) -> list[str]:
    """The names of all the files in the split set that this one belongs to."""
    match = _SPLIT.fullmatch(name)
    if not match:
        return [name]
    if not 0 < int(match[3]) <= MAX_SPLITS:
        raise ColibriError(f"{name} is one of {int(match[3])} files. A model may have from 1 to {MAX_SPLITS}")
    return [f"{match[1]}-{number:05}-of-{match[3]}{SUFFIX}" for number in range(1, int(match[3]) + 1)]


def models_among(names: list[str]) -> list[str]:
    """The first file of each model among these file names."""
    wanted = (name for name in names if name.lower().endswith(SUFFIX) and not _COMPANION.search(Path(name).name))
    return sorted({split_names(name)[0] for name in wanted})
