"""From a hub id or a local checkpoint to a converted folder, which has its label only once it is whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from colibri_kernels import KernelError
from colibri_kernels.compiled import load_kernels
from colibrid.convert.plan import plan_shards
from colibrid.convert.presets import PRESETS
from colibrid.convert.sealing import seal
from colibrid.convert.storage import locked, require_space
from colibrid.convert.writer import write_model
from colibrid.errors import ColibriError
from colibrid.formats.checkpoint import read_checkpoint
from colibrid.formats.converted import FORMAT_VERSION, LABEL_FILE, Label, read_label
from colibrid.formats.manifest import Manifest
from colibrid.hub import Repository
from colibrid.sizes import format_size
from colibrid.terminal import progress_bar, say

# Inside the target, so that it is on the same drive even if the target is a mount point.
WORKSHOP = ".colibrid-partial"
_ELSEWHERE = "choose another drive with --to"


@contextmanager
def _workshop(target: Path) -> Iterator[None]:
    """After a failure only downloads are kept, so that the next try needn't fetch them again."""
    folder, is_new = target / WORKSHOP, not target.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(target, "pull"):
        try:
            shutil.rmtree(folder / "converted", ignore_errors=True)
            yield
            shutil.rmtree(folder)
        except BaseException:
            shutil.rmtree(folder / "converted", ignore_errors=True)
            with suppress(OSError):
                folder.rmdir()
                if is_new:
                    target.rmdir()
            raise


def _download(repository: Repository, target: Path) -> Path:
    folder = target / WORKSHOP / f"download-{repository.revision}"
    for other in set((target / WORKSHOP).glob("download-*")) - {folder}:
        shutil.rmtree(other)
    if missing := repository.missing_bytes(folder):
        require_space(target, missing, "the download", _ELSEWHERE)
        say(f"Downloading {repository.name} ({format_size(missing)})")
    repository.download(folder)
    return folder


def _convert(checkpoint: Manifest, source: str, revision: str, quant: str, compress: bool, target: Path) -> None:
    shards, folder = plan_shards(checkpoint, PRESETS[quant]), target / WORKSHOP / "converted"
    require_space(target, sum(shard.nbytes for shard in shards), "the converted model", _ELSEWHERE)
    try:
        load_kernels()
    except KernelError as error:
        raise ColibriError(str(error)) from error
    say(f"Converting to {quant}: {PRESETS[quant].summary}; norms and routers at float32")
    folder.mkdir()
    with progress_bar("Converting", sum(item.source.nbytes for shard in shards for item in shard.items)) as advance:
        digest, documents = write_model(checkpoint, shards, folder, advance)
    label = Label(
        FORMAT_VERSION, quant, source, revision, digest, [shard.file for shard in shards], documents, compress
    )
    seal(folder, label)
    for name in label.files:
        (folder / name).rename(target / name)


def _check_same(label: Label, source: Path | str, quant: str, compress: bool, target: Path) -> None:
    """The hub isn't asked, so that a model that is here works offline."""
    advice = "Choose another --name, or `colibrid rm` the old one"
    if (label.source, label.quant) != (str(source), quant):
        raise ColibriError(f"{target} already holds {label.source} at {label.quant}. {advice}")
    if compress and not label.compressed:
        raise ColibriError(f"{target} already holds {label.source}, not compressed. {advice}")
    if isinstance(source, Path) and read_checkpoint(source).identity != label.revision:
        raise ColibriError(f"{source} has changed since it was converted into {target}. {advice}")


def pull(source: Path | str, quant: str, target: Path, compress: bool = False) -> bool:
    """`source` is a checkpoint's folder or a hub id. False if `target` already holds that very conversion."""
    if isinstance(source, Path) and (source / LABEL_FILE).exists():
        raise ColibriError(f"{source} is already converted. `colibrid add` serves it as it is")
    if (target / LABEL_FILE).exists():
        _check_same(read_label(target), source, quant, compress, target)
        return False
    if target.exists() and (not target.is_dir() or {path.name for path in target.iterdir()} - {WORKSHOP, "lost+found"}):
        raise ColibriError(f"{target} is in the way. Choose another --name, or a new or empty folder with --to")
    origin = read_checkpoint(source) if isinstance(source, Path) else Repository(source)
    with _workshop(target):
        if isinstance(origin, Manifest):
            _convert(origin, str(source), origin.identity, quant, compress, target)
        else:
            _convert(read_checkpoint(_download(origin, target)), str(source), origin.revision, quant, compress, target)
    return True
