"""What an estimate assumes of this machine: the budgets that a daemon has or would have, and the speeds."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from colibrid.common import saved_settings
from colibrid.common.errors import GpuError, NoDaemonError
from colibrid.common.home import find_home
from colibrid.common.settings import choose_budget, read_settings
from colibrid.common.sizes import SizeOrAuto, parse_size, parse_size_or_auto
from colibrid.common.terminal import say
from colibrid.ipc import protocol
from colibrid.ipc.connection import connect

if TYPE_CHECKING:
    from colibrid.planning.offers import Machine


def ram_budget(ram: int | None, socket: Path | None) -> tuple[int, str]:
    if ram is None:
        with suppress(NoDaemonError), connect(socket) as connection:
            return connection.ask(protocol.GetStatus(), protocol.Status).ram.budget_bytes, "the running daemon's"
    home = find_home(socket)
    if ram is None and (last := saved_settings.restore(home)) and last.flags.ram is not None:
        return last.flags.ram, "the last daemon's, which the next one keeps"
    return choose_budget(ram, read_settings(home.config), home.config)


def vram_budget(wanted: SizeOrAuto | None, socket: Path | None) -> int:
    """A size needs no GPU, so that one can plan for a card before buying it."""
    from colibrid.cache.vram_budget import choose_vram

    if wanted is None:
        with suppress(NoDaemonError), connect(socket) as connection:
            vram = connection.ask(protocol.GetStatus(), protocol.Status).vram
            return 0 if vram.problem else vram.budget_bytes
        home = find_home(socket)
        last = saved_settings.restore(home)
        wanted = last.flags.vram if last and last.flags.vram is not None else read_settings(home.config).vram_wanted
    if wanted != "auto":
        return wanted
    budget = choose_vram(wanted, is_trial=True)
    say(f"--vram auto would take {budget.describe()}.")
    return budget.nbytes


def vram_speed() -> tuple[int, str]:
    from colibrid.gpu.driver import find_gpus
    from colibrid.planning.vram_split import TYPICAL_VRAM_RATE

    try:
        gpu = find_gpus()[0]
        return gpu.memory_bytes_per_second or TYPICAL_VRAM_RATE, f"as {gpu.name} is rated"
    except GpuError:
        return TYPICAL_VRAM_RATE, "assumed, since no GPU is here"


def nearest_folder(path: Path) -> Path:
    """One that exists, on the drive that `path` would be on."""
    return next(each for each in (path, *path.absolute().parents) if each.is_dir())


def measure(target: Path | None, socket: Path | None) -> "Machine":
    """As `plan` does with no flags, for a model that would go to `target` or else to the usual folder."""
    from colibrid.planning import probes
    from colibrid.planning.offers import Machine

    ram, vram = os.environ.get("COLIBRI_RAM"), os.environ.get("COLIBRI_VRAM")
    vram_bytes = vram_budget(parse_size_or_auto(vram) if vram else None, socket)
    folder = nearest_folder(target or find_home().models)
    return Machine(
        ram_budget_bytes=ram_budget(parse_size(ram) if ram else None, socket)[0],
        vram_budget_bytes=vram_bytes,
        free_bytes=shutil.disk_usage(folder).free,
        memory_bytes_per_second=int(probes.memory_bytes_per_second()),
        drive_bytes_per_second=int(probes.empty_drive_speed(folder).bytes_per_second),
        vram_bytes_per_second=vram_speed()[0] if vram_bytes else 0,
    )
