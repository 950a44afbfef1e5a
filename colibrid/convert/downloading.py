"""`pull REPO:QUANT`: GGUF files as they are. The metadata is written first, and a file is renamed once it is whole."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from colibrid.common.errors import ColibriError
from colibrid.common.terminal import progress_bar, say
from colibrid.convert.download_checksums import DownloadChecksums
from colibrid.convert.pull import ELSEWHERE, Review
from colibrid.convert.storage import locked, names_in, require_space, write_metadata
from colibrid.formats import downloads
from colibrid.formats.file_checksums import checksums_of
from colibrid.formats.gguf.model import documents_of
from colibrid.formats.manifest import UNFINISHED_FOLDER, Manifest
from colibrid.hub.files import HubFiles
from colibrid.hub.gguf import GgufRepository


def _earlier(target: Path, source: str) -> downloads.DownloadMetadata | None:
    if (target / downloads.METADATA_FILE).exists():
        metadata = downloads.read_metadata(target)
        if metadata.source != source:
            raise ColibriError(f"{target} already holds {metadata.source}. {ELSEWHERE}")
        return metadata
    if target.is_file() or names_in(target):
        raise ColibriError(f"{target} is in the way: a pull needs a new or empty folder. {ELSEWHERE}")
    return None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _fetch_file(
    hub: HubFiles, file: str, path: Path, checksums: DownloadChecksums, advance: Callable[[int], None]
) -> None:
    def on_bytes(count: int) -> None:
        checksums.catch_up(path)
        advance(count)

    hub.resume(file, path, on_bytes)
    checksums.finish(path)


def _fetch(repository: GgufRepository, manifest: Manifest, metadata: downloads.DownloadMetadata, target: Path) -> None:
    unfinished = target / UNFINISHED_FOLDER
    names = {file: Path(file).name for file in repository.files}
    wanted = {file: name for file, name in names.items() if _size(target / name) != metadata.files[name]}
    left = sum(metadata.files[name] - _size(unfinished / name) for name in wanted.values())
    require_space(target, left, "the download", "choose another drive with --to")
    write_metadata(target / downloads.METADATA_FILE, metadata)
    unfinished.mkdir(exist_ok=True)
    checksums = DownloadChecksums(manifest, target / downloads.CHECKSUMS_FILE)
    try:
        with progress_bar("Downloading", left) as advance:
            for file, name in wanted.items():
                _fetch_file(repository.hub, file, unfinished / name, checksums, advance)
                (unfinished / name).replace(target / name)
    except BaseException:
        say(f"The download so far is in {target}. The same command resumes it.")
        raise


def download(source: str, target: Path, review: Review) -> tuple[Path, bool]:
    """The model's first file, and whether any was missing or short. If none is, the hub isn't asked."""
    metadata = _earlier(target, source)
    is_whole = metadata and all(_size(target / file) == size for file, size in metadata.files.items())
    if not (metadata and is_whole):
        metadata = _complete(source, metadata, target, review)
    with suppress(OSError):
        (target / UNFINISHED_FOLDER).rmdir()
    return target / next(iter(metadata.files)), not is_whole


def _complete(
    source: str, earlier: downloads.DownloadMetadata | None, target: Path, review: Review
) -> downloads.DownloadMetadata:
    repository = GgufRepository(source, earlier.revision if earlier else None)
    manifest = repository.manifest
    if not earlier:
        review(manifest, documents_of(repository.headers))
    sizes = {Path(file).name: repository.hub.size_of(file) for file in repository.files}
    target.mkdir(parents=True, exist_ok=True)
    metadata = downloads.DownloadMetadata(
        downloads.FORMAT_VERSION, source, repository.hub.revision, sizes, checksums_of(manifest, {})
    )
    with locked(target, "pull"):
        _fetch(repository, manifest, metadata, target)
    return metadata
