"""`status` and `list` for people."""

import sys
import time
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from colibrid.cli.drawing import bar, console, table
from colibrid.common.sizes import format_size
from colibrid.ipc import protocol


def _drives(status: protocol.Status, rates: list[float]) -> RenderableType:
    drives = table("DISK", "READ", "SPEED", *(["NOW"] if rates else []))
    notes = []
    for number, drive in enumerate(status.drives):
        speed = f"{format_size(drive.bytes_per_second)}/s" if drive.bytes_per_second else "-"
        now = [f"{format_size(int(rates[number]))}/s"] if rates else []
        drives.add_row(
            Text(drive.path), format_size(drive.bytes_read), Text("dropped", "red") if drive.problem else speed, *now
        )
        if drive.problem:
            notes.append(Text(f"dropped: {drive.problem}", "red"))
        if not drive.direct:
            notes.append(Text(f"buffered: {drive.path} refuses direct reads"))
    return Group(drives, *notes)


def _models(status: protocol.Status) -> RenderableType:
    has_vram = bool(status.vram.gpus)
    models = table(
        "MODEL", "EXPERTS IN MEMORY", "", *(["IN VRAM", "GPU LAYERS"] if has_vram else []), "PINNED", "RAM", "HITS"
    )
    for model in status.models:
        if model.same_as:
            models.add_row(Text(model.name), Text(f"the same as {model.same_as}", "dim"))
            continue
        experts = model.experts
        routed = model.hits + model.misses
        memory = format_size(model.ram_bytes) if model.ram_bytes else "on disk"
        hits = f"{model.hits / routed:.1%}" if routed else "-"
        cached = experts.vram + experts.ram
        cells: list[RenderableType] = [Text(model.name), Text("no experts", "dim"), ""]
        if experts.total:
            cells[1:] = [bar(cached, experts.total), f"{cached}/{experts.total}"]
        if has_vram:
            layers = model.gpu_layers + model.cpu_layers
            cells += [str(experts.vram), f"{model.gpu_layers}/{layers}" if layers else "-"]
        models.add_row(*cells, str(experts.pinned), memory, hits)
    return models


def kv_line(kv: protocol.KVUsage) -> Text:
    disk = f"{format_size(kv.disk_bytes)} of {format_size(kv.disk_budget_bytes)} on disk"
    line = Text(f"KV state: {format_size(kv.ram_bytes)} in RAM, {disk}")
    return line.append(f"\n{kv.problem}", "red") if kv.problem else line


def _client(client: protocol.ClientInfo) -> str:
    line = f"pid {client.pid} on {client.model}"
    if client.uses_vram:
        line += " with VRAM"
    if client.prefill:
        line += f" (prompt: {client.prefill.done_tokens} of {client.prefill.total_tokens} tokens)"
    return line


def _vram_parts(vram: protocol.Vram) -> str:
    expert_bytes = vram.used_bytes - vram.dense_bytes - vram.state_bytes
    parts = {"dense": vram.dense_bytes, "state": vram.state_bytes, "experts": expert_bytes}
    return ", ".join(f"{name} {format_size(nbytes)}" for name, nbytes in parts.items())


def _tiers(status: protocol.Status) -> RenderableType:
    tiers = table("", "", "")
    gpus = " and ".join(status.vram.gpus)
    for title, tier, where in (("VRAM", status.vram, f", on {gpus}"), ("RAM", status.ram, "")):
        if budget := tier.budget_bytes:
            used = Text(f"{format_size(tier.used_bytes)} of {format_size(budget)}{where}")
            tiers.add_row(title, bar(tier.used_bytes, budget), used)
            if isinstance(tier, protocol.Vram) and tier.used_bytes:
                tiers.add_row("", "", Text(_vram_parts(tier), "dim"))
    if not status.vram.problem:
        return Group(tiers)
    return Group(tiers, Text(f"VRAM is {'dropped' if gpus else 'not used'}: {status.vram.problem}", "red"))


def _status(status: protocol.Status, rates: list[float]) -> RenderableType:
    clients = ", ".join(map(_client, status.clients))
    sections = [
        _tiers(status),
        *([_models(status)] if status.models else []),
        *([_drives(status, rates)] if status.drives else []),
        kv_line(status.kv),
        Text(f"Clients: {clients or 'none'}"),
    ]
    return Group(Text(f"colibrid, pid {status.pid}", "bold"), *(part for section in sections for part in ("", section)))


def show_status(status: protocol.Status) -> None:
    console().print(_status(status, []))


def _with_rates(reports: Iterator[protocol.Status]) -> Iterator[RenderableType]:
    before: dict[tuple[int, str], int] = {}  # GGUF models may share a folder
    then = time.monotonic()
    for status in reports:
        now = time.monotonic()
        read = {(number, drive.path): drive.bytes_read for number, drive in enumerate(status.drives)}
        yield _status(status, [max(0, count - before.get(key, count)) / (now - then) for key, count in read.items()])
        before = read
        then = now


def watch_status(reports: Iterator[protocol.Status]) -> None:
    if sys.stdout.isatty():
        with Live(console=console(), auto_refresh=False, redirect_stdout=False) as live:
            for view in _with_rates(reports):
                live.update(view, refresh=True)
    else:
        for view in _with_rates(reports):
            console().print(view, "")


def show_models(models: list[protocol.ModelInfo]) -> None:
    listing = table("NAME", "FAMILY", "WEIGHTS", "SIZE", "PATH")
    for model in models:
        paths = "\n".join([model.path, *(f"mirror: {mirror}" for mirror in model.mirrors)])
        family = model.family if model.task == "generation" else f"{model.family}, {model.task}"
        listing.add_row(*map(Text, (model.name, family, model.quant, format_size(model.size_bytes), paths)))
    console().print(listing)
