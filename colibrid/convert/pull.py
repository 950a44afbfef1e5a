"""From a hub id or a local checkpoint to a converted folder, which appears whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from colibri_kernels import KernelError
from colibri_kernels.library import library
from colibrid.convert.plan import plan_shards
from colibrid.convert.presets import PRESETS
from colibrid.convert.writer import write_model
from colibrid.errors import ColibriError
from colibrid.formats.checkpoint import read_checkpoint
from colibrid.formats.converted import LABEL_FILE, read_label
from colibrid.hub import Repository
from colibrid.sizes import format_size
from colibrid.terminal import progress_bar, say


def _require_space(folder: Path, nbytes: int, purpose: str) -> None:
    if nbytes > (free := shutil.disk_usage(folder).free):
        raise ColibriError(
            f"{purpose} needs {format_size(nbytes)} in {folder.parent}, which has {format_size(free)} free. "
            f"Free {format_size(nbytes - free)}, or choose another drive with --to"
        )


@contextmanager
def _workshop(target: Path) -> Iterator[Path]:
    """A folder beside the target. After a failure it keeps only downloads, so that the next try resumes."""
    folder = target.with_name(f".{target.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise ColibriError(f"another `colibrid pull` is writing {target}") from None
    try:
        shutil.rmtree(folder / "converted", ignore_errors=True)
        yield folder
        shutil.rmtree(folder)
    except BaseException:
        shutil.rmtree(folder / "converted", ignore_errors=True)
        if not any(folder.iterdir()):
            folder.rmdir()
        raise
    finally:
        os.close(lock)


def _download(repository: Repository, workshop: Path) -> Path:
    folder = workshop / "download"
    if missing := repository.missing_bytes(folder):
        _require_space(workshop, missing, "the download")
        say(f"Downloading {repository.name} ({format_size(missing)})")
    repository.download(folder)
    return folder


def _convert(checkpoint: Path, quant: str, origin: str, folder: Path) -> None:
    source = read_checkpoint(checkpoint)
    shards = plan_shards(source, PRESETS[quant])
    _require_space(folder.parent, sum(shard.nbytes for shard in shards), "the converted model")
    try:
        library()
    except KernelError as error:
        raise ColibriError(str(error)) from error
    say(f"Converting to {quant}: {PRESETS[quant].summary}; norms and routers at float32")
    folder.mkdir()
    with progress_bar("Converting", sum(item.source.nbytes for shard in shards for item in shard.items)) as advance:
        write_model(source, shards, quant, origin, folder, advance)


def pull(source: Path | str, quant: str, target: Path) -> bool:
    """`source` is a checkpoint's folder or a hub id. False if `target` already holds that very conversion."""
    if (target / LABEL_FILE).exists() and (label := read_label(target)):
        if (label.source, label.quant) == (str(source), quant):
            return False
        raise ColibriError(f"{target} already holds {label.source} at {label.quant}. Choose another --name")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ColibriError(f"{target} is in the way. Choose another --name or --to")
    if isinstance(source, Path) and (source / LABEL_FILE).exists():
        raise ColibriError(f"{source} is already converted. `colibrid add` serves it as it is")
    origin = source if isinstance(source, Path) else Repository(source)
    with _workshop(target) as workshop:
        checkpoint = origin if isinstance(origin, Path) else _download(origin, workshop)
        _convert(checkpoint, quant, str(source), workshop / "converted")
        (workshop / "converted").rename(target)
    return True
