"""A model that could be pulled, and how it would do on this machine."""

from typing import NamedTuple

from msgspec import Struct

from colibrid.common.sizes import format_flag
from colibrid.planning import probes
from colibrid.planning.forecast import ModelShape, forecast


class Machine(NamedTuple):
    ram_budget_bytes: int
    vram_budget_bytes: int
    free_bytes: int  # on the drive that the model would go to
    memory_bytes_per_second: int
    drive_bytes_per_second: int
    vram_bytes_per_second: int


class Offer(Struct):
    source: str  # as `pull` takes it
    download_bytes: int
    problem: str | None = None  # why it can't run here
    # These two are None where there is no estimate.
    tokens_per_second: float | None = None
    share_in_memory: float | None = None  # of its experts


class Advice(Struct):
    offers: list[Offer]
    recommended: str | None  # the source of one of them


def offer_of(source: str, download_bytes: int, shape: ModelShape, machine: Machine) -> Offer:
    found = forecast(
        shape,
        machine.ram_budget_bytes,
        machine.memory_bytes_per_second,
        machine.drive_bytes_per_second,
        machine.vram_budget_bytes,
        machine.vram_bytes_per_second or 1,
        probes.cpu(),
    )
    if not found.fits:
        return Offer(source, download_bytes, f"needs --ram {format_flag(found.min_ram_bytes)}")
    experts = found.experts
    share = (experts.ram + experts.vram) / experts.total if experts.total else 1.0
    problem = "too large for the drive: see --to" if download_bytes > machine.free_bytes else None
    return Offer(source, download_bytes, problem, found.tokens_per_second, share)
