"""From a path that a user gave to the manifest of the model there."""

import stat
from collections.abc import Callable
from pathlib import Path

import msgspec

from colibrid.common.documents import read_text
from colibrid.common.errors import ColibriError
from colibrid.formats.checkpoint import read_checkpoint, shard_names
from colibrid.formats.converted import METADATA_FILE, read_converted
from colibrid.formats.gguf.files import is_gguf, models_among, split_names
from colibrid.formats.gguf.mtp_files import heads_beside
from colibrid.formats.gguf.reading import read_gguf, read_gguf_documents
from colibrid.formats.indexer import with_indexer
from colibrid.formats.manifest import DOCUMENTS, UNFINISHED_FOLDER, HeaderChecksum, Manifest
from colibrid.formats.partial_copies import as_it_grows, require_layers
from colibrid.formats.towers.manifest import TowerManifest

# Raise this when the same files would give another manifest, so that registered models are indexed again.
READER_VERSION = 3


def snapshot_of(folder: Path) -> Path:
    """A model in a Hugging Face cache lies in the current one of its snapshots."""
    reference = folder / "refs/main"
    return folder / "snapshots" / read_text(reference).strip() if reference.exists() else folder


def _first_file(path: Path) -> Path:
    """A link keeps its own name: in a Hugging Face cache, that is how it finds the rest of its set."""
    return path.parent.resolve() / split_names(path.name)[0]


def model_path(path: Path) -> Path:
    """A GGUF's first file. Else the folder itself, the one around a shard, or a Hugging Face cache's snapshot."""
    if not path.exists():
        raise ColibriError(f"{path} does not exist")
    if is_gguf(path):
        return _first_file(path)
    if path.is_file():
        if path.suffix != ".safetensors":
            raise ColibriError(f"{path} is not a model. Give a GGUF file, or a folder with config.json and safetensors")
        path = path.parent
    path = snapshot_of(path)
    if (path / UNFINISHED_FOLDER).exists() and not (path / METADATA_FILE).exists():
        raise ColibriError(f"{path} holds an unfinished pull. Run that `colibrid pull` again to finish it")
    if not any(path.glob("*.safetensors")) and (models := models_among([each.name for each in path.glob("*")])):
        if len(models) > 1:
            raise ColibriError(f"{path} holds {len(models)} models. Name one of its files, such as {models[0]}")
        return _first_file(path / models[0])
    if not (path / "config.json").exists():
        raise ColibriError(f"{path} is not a model: it has no config.json, and no GGUF file")
    return path.resolve()


def is_gone(path: Path) -> bool:
    """Whether a model has been moved or deleted. An empty mount point counts, and an unreadable path doesn't."""
    try:
        (path / "config.json" if stat.S_ISDIR(path.stat().st_mode) else path).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def read_manifest(path: Path, indexer: str = "", may_be_partial: bool = False) -> Manifest:
    if not path.exists():
        raise ColibriError(f"{path} is missing. Download or copy it again. If you moved it, `colibrid add` it there")
    if not may_be_partial:  # Its holes would read as zeros.
        require_layers(path.parent if path.is_file() else path)
    read: Callable[[Path], Manifest] = read_checkpoint
    if path.is_file():
        read = read_gguf
    elif (path / METADATA_FILE).exists():
        read = read_converted
    manifest = msgspec.structs.replace(as_it_grows(read(path)), reader_version=READER_VERSION)
    for name in manifest.stamps.keys() - manifest.headers.keys():  # the small files, which are read whole
        manifest.headers[name] = HeaderChecksum.of(Path(manifest.folder, name).read_bytes())
    return with_indexer(manifest, Path(indexer)) if indexer else manifest


def _has_no_new_files(manifest: Manifest) -> bool:
    """A container's or a GGUF's MTP head may be added later, and so may a container's indexer."""
    if manifest.first_file:
        return heads_beside(manifest.path) == manifest.heads_beside
    return METADATA_FILE in manifest.stamps or {*shard_names(manifest.path)} <= {*manifest.stamps}


def is_current(manifest: Manifest) -> bool:
    """Whether reading the files again would give the same manifest."""
    try:
        is_same = manifest.reader_version == READER_VERSION and manifest.has_same_stamps()
        return is_same and _has_no_new_files(manifest) and manifest.has_same_headers()
    except (ColibriError, OSError):
        return False


def read_documents(folder: Path) -> dict[str, str]:
    return {name: read_text(folder / name) for name in DOCUMENTS if (folder / name).exists()}


def documents_at(path: Path) -> dict[str, str]:
    """For when no current manifest is at hand."""
    return read_gguf_documents(read_gguf(path)) if path.is_file() else read_documents(path)


def documents_for(manifest: Manifest) -> dict[str, str]:
    if isinstance(manifest, TowerManifest):
        return {}
    return read_gguf_documents(manifest) if manifest.first_file else read_documents(manifest.path)
