"""`pull REPO:QUANT`: GGUF files as they are. The label comes first, and a file gets its name once it is whole."""

from contextlib import suppress
from pathlib import Path

from colibrid.convert.pull import Review
from colibrid.convert.storage import locked, require_space, write_label
from colibrid.errors import ColibriError
from colibrid.formats import downloads
from colibrid.formats.gguf.model import assemble, documents_of
from colibrid.formats.manifest import UNFINISHED_FOLDER
from colibrid.hub_gguf import GgufRepository
from colibrid.terminal import progress_bar, say


def _earlier(target: Path, source: str) -> downloads.Label | None:
    if (target / downloads.LABEL_FILE).exists():
        if (label := downloads.read_label(target)).source != source:
            raise ColibriError(f"{target} already holds {label.source}. Choose another --name or --to")
        return label
    if target.is_file() or {path.name for path in target.glob("*")} - {"lost+found"}:
        raise ColibriError(f"{target} is in the way: a pull needs a new or empty folder. Choose another --name or --to")
    return None


def _fetch(repository: GgufRepository, target: Path) -> None:
    hub, unfinished = repository.hub, target / UNFINISHED_FOLDER
    wanted = {
        file: unfinished / Path(file).name for file in repository.files if not (target / Path(file).name).exists()
    }
    left = sum(hub.size_of(file) - (path.stat().st_size if path.exists() else 0) for file, path in wanted.items())
    require_space(target, left, "the download", "choose another drive with --to")
    unfinished.mkdir(exist_ok=True)
    with progress_bar("Downloading", left) as advance:
        for file, path in wanted.items():
            hub.resume(file, path, advance)
            path.rename(target / path.name)
    with suppress(OSError):
        unfinished.rmdir()


def download(source: str, target: Path, review: Review) -> tuple[Path, bool]:
    """The model's first file, and whether anything was missing. With nothing missing, the hub isn't asked."""
    label = _earlier(target, source)
    if label and all((target / file).exists() for file in label.files):
        return target / label.files[0], False
    repository = GgufRepository(source, label.revision if label else None)
    names = [Path(file).name for file in repository.files]
    if not label:
        review(assemble(headers := repository.headers()), documents_of(headers))
    target.mkdir(parents=True, exist_ok=True)
    with locked(target, "pull"):
        label = downloads.Label(downloads.FORMAT_VERSION, source, repository.hub.revision, names)
        write_label(target / downloads.LABEL_FILE, label)
        try:
            _fetch(repository, target)
        except BaseException:
            say(f"The download so far is in {target}. The same command resumes it.")
            raise
    return target / names[0], True
