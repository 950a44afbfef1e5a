"""What `doctor` looks at. Nothing here writes a file or starts a daemon."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct

from colibri_kernels import KernelError
from colibri_kernels.cpu.backends import choose_backend
from colibrid.cache.resident import expert_cache_for
from colibrid.common.errors import ColibriError, GpuError, NoDaemonError
from colibrid.common.home import Home
from colibrid.common.machine import available_memory, default_threads, memory_nodes
from colibrid.common.saved_settings import restore
from colibrid.common.settings import choose_budget, read_settings
from colibrid.common.sizes import GIB, SizeOrAuto, format_flag, format_size, parse_size, parse_size_or_auto
from colibrid.formats import partial_copies
from colibrid.formats.blocks import Blocks
from colibrid.formats.mirrors import FolderContents, mirror_contents, own_contents
from colibrid.formats.registered import blocks_of
from colibrid.gpu.driver import find_gpus
from colibrid.ipc import protocol
from colibrid.ipc.connection import connect
from colibrid.planning import probes
from colibrid.policy.placement import Placement
from colibrid.storage.copies import Copy
from colibrid.storage.index_damage import find_damage
from colibrid.storage.sources import explain_read

Status = Literal["ok", "warning", "failure"]

SLOW_DRIVE_BYTES_PER_SECOND = 400e6  # under a SATA SSD's


class Finding(Struct):
    check: str
    status: Status
    detail: str
    model: str | None = None


def _cpu() -> Finding:
    try:
        backend = choose_backend().name
    except KernelError as error:
        return Finding("cpu", "failure", str(error))
    detail = f"{default_threads()} threads, {backend} kernels"
    if backend == "portable":
        return Finding("cpu", "warning", f"{detail}. These are several times slower than the SIMD ones")
    return Finding("cpu", "ok", detail)


def _memory() -> Iterator[Finding]:
    available, limit = available_memory()
    nodes = len(memory_nodes())
    spread = f", interleaved over {nodes} nodes" if nodes > 1 else ""
    rate = format_size(int(probes.memory_bytes_per_second()))
    detail = f"{format_size(available)} available in {limit}, {rate}/s{spread}"
    yield Finding("memory", "ok" if available >= GIB else "warning", detail)
    if probes.has_huge_pages():
        yield Finding("huge_pages", "ok", "offered")
    else:
        yield Finding("huge_pages", "warning", "not offered, so new clients start slower. They need Linux 6.1 or later")


def _gpus(wanted: SizeOrAuto) -> Finding:
    """List the GPUs without creating a CUDA context, which would take some of their memory."""
    try:
        names = " and ".join(gpu.name for gpu in find_gpus())
    except GpuError as error:
        if not wanted:
            return Finding("gpu", "ok", f"none is needed, and none is usable: {error}")
        return Finding("gpu", "warning" if wanted == "auto" else "failure", f"none is usable: {error}")
    return Finding("gpu", "ok", f"{names}, which `colibrid serve --vram` can use")


def _folder(check: str, folder: Path) -> Finding:
    nearest = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return Finding(
            check, "failure", f"{nearest} is not a folder that you can write to. Fix it, or set COLIBRI_HOME"
        )
    free = shutil.disk_usage(nearest).free
    return Finding(check, "ok" if free >= GIB else "warning", f"{folder}, {format_size(free)} free")


def _index(folder: Path) -> Finding:
    try:
        problem = find_damage(folder)
    except OSError as error:
        return Finding("index", "failure", explain_read(error))
    if problem:
        advice = "The daemon keeps that file aside and rebuilds the index at its next use: run `colibrid list`"
        return Finding("index", "failure", f"{problem}. {advice}")
    return Finding("index", "ok", str(folder) if folder.exists() else "there is none yet")


def _copy(check: str, model: str, contents: FolderContents, blocks: Blocks) -> Finding:
    Copy(contents, blocks).read_sample()
    rate, is_direct = probes.drive_speed(contents.shards)
    detail = f"{contents.folder} reads at {format_size(int(rate))}/s"
    if not is_direct:
        return Finding(check, "warning", f"{detail}, and refuses direct reads, which costs CPU time", model)
    if rate < SLOW_DRIVE_BYTES_PER_SECOND and sum(stamp.size for stamp in contents.stamps.values()) > GIB // 8:
        return Finding(check, "warning", f"{detail}. Misses will be slow: an NVMe drive gives 2 GiB/s or more", model)
    return Finding(check, "ok", detail, model)


def _model(info: protocol.ModelInfo, details: protocol.Details, budget_bytes: int) -> Iterator[Finding]:
    if details.faults:
        raise ColibriError(f"{details.faults[0].detail}. `colibrid verify {info.name}` says more")
    blocks = blocks_of(details, may_be_partial=True)
    if partial := partial_copies.read_metadata(Path(blocks.manifest.folder)):
        yield Finding("model", "ok", f"a partial copy for a cluster, with {len(partial.layers)} layers", info.name)
        return
    cache = expert_cache_for(blocks)
    yield _copy("model", info.name, own_contents(blocks), blocks)
    minimum = Placement.minimum_bytes([cache])
    if minimum > budget_bytes:
        yield Finding("fit", "warning", f"it needs --ram {format_flag(minimum)}, and the daemon has less", info.name)
    for mirror in info.mirrors:
        try:
            yield _copy("mirror", info.name, mirror_contents(Path(mirror), blocks), blocks)
        except ColibriError as error:
            yield Finding("mirror", "warning", f"a mirror is unusable: {error}", info.name)


def _daemon(socket: Path | None) -> Iterator[Finding]:
    with connect(socket) as connection:
        status = connection.ask(protocol.GetStatus(), protocol.Status)
        used = f"{format_size(status.ram.used_bytes)} of {format_size(status.ram.budget_bytes)}"
        yield Finding("daemon", "ok", f"pid {status.pid}, using {used}")
        vram = status.vram
        if vram.problem:
            yield Finding("vram", "warning", f"not in use: {vram.problem}")
        elif vram.gpus:
            yield Finding("vram", "ok", f"using {format_size(vram.used_bytes)} of {format_size(vram.budget_bytes)}")
        for drive in (drive for drive in status.drives if drive.problem):
            is_mirror = any(drive.path in info.mirrors for info in status.models)
            yield Finding("drive", "warning" if is_mirror else "failure", f"dropped: {drive.problem}")
        for info in status.models:
            try:
                details = connection.ask(protocol.Inspect(info.name), protocol.Details)
                yield from _model(info, details, status.ram.budget_bytes)
            except (ColibriError, OSError) as error:
                yield Finding("model", "failure", explain_read(error), info.name)


def run_checks(home: Home, socket: Path | None) -> Iterator[Finding]:
    yield _cpu()
    yield from _memory()
    try:
        settings = read_settings(home.config)
        yield _gpus(parse_size_or_auto(os.environ.get("COLIBRI_VRAM") or str(settings.vram)))
        ram = os.environ.get("COLIBRI_RAM")
        budget, origin = choose_budget(parse_size(ram) if ram else None, settings, home.config)
        last = restore(home)
        if last and last.flags.ram is not None:
            budget = last.flags.ram
            origin = "the last daemon's, which is kept until `colibrid stop`"
        yield Finding("settings", "ok", f"a new daemon's budget would be {format_size(budget)}: {origin}")
    except ColibriError as error:
        yield Finding("settings", "failure", str(error))
    yield from (_folder("models_folder", home.models), _folder("state_folder", home.state))
    yield _index(home.state / "index")
    try:
        yield from _daemon(socket)
    except NoDaemonError:
        yield Finding("daemon", "ok", "not running, so models and their drives are not checked")
    except ColibriError as error:
        yield Finding("daemon", "failure", str(error))
