"""What a model may be called, and what it is called by default."""

import re
from pathlib import Path

from colibrid.common.errors import ColibriError
from colibrid.formats.gguf.files import stem_of

MAX_NAME_LENGTH = 100
_NAME = re.compile(rf"\w[\w.:-]{{0,{MAX_NAME_LENGTH - 1}}}")


def suggested_name(path: Path) -> str:
    """The last part of a path or a repository's id."""
    stem = path.parents[1].name.split("--")[-1] if path.parent.name == "snapshots" else stem_of(path.name)
    plain = re.sub(r"[^\w.:]+", "-", stem.lower()).replace("-gguf:", ":")
    return plain.strip("-.:")[: MAX_NAME_LENGTH - 10] or "model"


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ColibriError(f"{name!r} can't be a model's name. Use up to {MAX_NAME_LENGTH} letters, digits and _ . : -")
    return name
