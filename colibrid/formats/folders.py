"""From a path that a user gave to the manifest of the model there."""

import re
from pathlib import Path

from colibrid.documents import read_text
from colibrid.errors import ColibriError
from colibrid.formats.checkpoint import read_checkpoint, shard_names
from colibrid.formats.converted import LABEL_FILE, read_converted
from colibrid.formats.manifest import DOCUMENTS, UNFINISHED_FOLDER, Manifest

MAX_NAME_LENGTH = 100
_NAME = re.compile(rf"\w[\w.:-]{{0,{MAX_NAME_LENGTH - 1}}}")


def snapshot_of(folder: Path) -> Path:
    """A model in a Hugging Face cache lies in the current one of its snapshots."""
    reference = folder / "refs/main"
    return folder / "snapshots" / read_text(reference).strip() if reference.exists() else folder


def model_folder(path: Path) -> Path:
    """The folder itself, the one around a shard, or the current snapshot in a Hugging Face cache."""
    if not path.exists():
        raise ColibriError(f"{path} does not exist")
    if path.is_file():
        if path.suffix != ".safetensors":
            raise ColibriError(f"{path} is not a model. Give a folder with config.json and safetensors files")
        path = path.parent
    path = snapshot_of(path)
    if (path / UNFINISHED_FOLDER).exists() and not (path / LABEL_FILE).exists():
        raise ColibriError(f"{path} holds an unfinished pull. Run that `colibrid pull` again to finish it")
    if not (path / "config.json").exists():
        raise ColibriError(f"{path} is not a model: it has no config.json")
    return path.resolve()


def read_manifest(folder: Path) -> Manifest:
    return read_converted(folder) if (folder / LABEL_FILE).exists() else read_checkpoint(folder)


def is_current(manifest: Manifest) -> bool:
    """Whether the folder has the same files still, and no new shard: a container's MTP head and indexer come apart."""
    folder = Path(manifest.folder)
    try:
        return manifest.is_current() and (LABEL_FILE in manifest.stamps or {*shard_names(folder)} <= {*manifest.stamps})
    except (ColibriError, OSError):
        return False


def read_documents(folder: Path) -> dict[str, str]:
    return {name: read_text(folder / name) for name in DOCUMENTS if (folder / name).exists()}


def suggested_name(path: Path) -> str:
    """The last part of a folder's path or a repository's id."""
    stem = path.parents[1].name.split("--")[-1] if path.parent.name == "snapshots" else path.name
    return re.sub(r"[^\w.:]+", "-", stem.lower()).strip("-.:")[: MAX_NAME_LENGTH - 10] or "model"


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ColibriError(f"{name!r} can't be a model's name. Use up to {MAX_NAME_LENGTH} letters, digits and _ . : -")
    return name
