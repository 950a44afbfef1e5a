"""Deleting what `pull` wrote. Anything else in the folder is the user's."""

from contextlib import suppress
from pathlib import Path

from colibrid.common.errors import ColibriError
from colibrid.formats import converted, downloads, partial_copies
from colibrid.formats.gguf.files import SUFFIX
from colibrid.formats.manifest import NESTED_DOCUMENTS, UNFINISHED_FOLDER
from colibrid.formats.towers.manifest import PULLED_MMPROJ, PULLED_TOWER, UNFINISHED

_TOWERS = [name + ending for name in (PULLED_TOWER, PULLED_MMPROJ) for ending in ("", UNFINISHED)]


def _files_from(folder: Path, source: str) -> list[str]:
    with suppress(ColibriError):  # with damaged metadata, nothing is known to be ours
        if partial := partial_copies.read_metadata(folder):
            return partial.all_files
        if (folder / converted.METADATA_FILE).exists() and (
            metadata := converted.read_metadata(folder)
        ).source == source:
            return metadata.files
        if (folder / downloads.METADATA_FILE).exists() and (listed := downloads.read_metadata(folder)).source == source:
            unfinished = [f"{UNFINISHED_FOLDER}/{name}" for name in listed.files]
            return [*listed.files, *unfinished, downloads.CHECKSUMS_FILE, downloads.METADATA_FILE]
    return []


def delete_pulled(path: Path, source: str) -> None:
    is_gguf = path.is_file() or (path.suffix.lower() == SUFFIX and not path.is_dir())
    folder = path.parent if is_gguf else path
    if files := _files_from(folder, source):
        for name in (*_TOWERS, *files):
            (folder / name).unlink(missing_ok=True)
        nested = (
            UNFINISHED_FOLDER,
            partial_copies.INDEXER_FOLDER,
            *(name.partition("/")[0] for name in NESTED_DOCUMENTS),
        )
        for each in (*(folder / name for name in nested), folder):
            with suppress(OSError):  # it holds other files, or is a mount point
                each.rmdir()
