"""`plan`: will it fit, and how fast will it be?"""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click
import msgspec
from click.core import ParameterSource

from colibrid.cli.machine import nearest_folder, ram_budget, vram_budget, vram_speed
from colibrid.common.errors import ColibriError, NoDaemonError, UnknownModelError
from colibrid.common.home import find_home
from colibrid.common.hub_ids import hub_id, is_hub_id, names_gguf
from colibrid.common.sizes import SizeOrAuto, format_flag, format_size, parse_size, parse_size_or_auto
from colibrid.common.terminal import cluster_option, json_option, parsed_by, print_json, socket_option
from colibrid.convert.presets import PRESETS, default_quant
from colibrid.ipc import protocol
from colibrid.ipc.completion import complete_model
from colibrid.ipc.connection import connect
from colibrid.ipc.launch import connect_or_start

if TYPE_CHECKING:
    from colibrid.planning.forecast import Forecast, ModelShape


class _Subject(NamedTuple):
    """The model that is being planned for, and the drive that it is on or would go to."""

    quant: str
    shape: "ModelShape"
    drive_rate: float
    download_bytes: int = 0
    free_bytes: int | None = None  # where `pull` would put it
    shard_bytes: int = 0  # the largest, which is on the drive beside the result


def _of_files(folder: Path, mirrors: list[str], quant: str | None, context: int | None) -> _Subject:
    from colibrid.formats.blocks import Blocks
    from colibrid.formats.context import require_context
    from colibrid.formats.converted import METADATA_FILE
    from colibrid.formats.folders import documents_for, read_manifest
    from colibrid.formats.mirrors import mirror_contents, own_contents
    from colibrid.planning import forecast, probes

    manifest = read_manifest(folder)
    if context:
        require_context(documents_for(manifest)["config.json"], context, "this model")
    blocks = Blocks(manifest)
    all_contents = [own_contents(blocks)]
    for mirror in mirrors:
        with suppress(ColibriError):  # the daemon would do without it too
            all_contents.append(mirror_contents(Path(mirror), blocks))
    rates: dict[int, float] = {}  # two folders on one drive are no faster than one
    for each in all_contents:
        paths = each.shards
        device = paths[0].stat().st_dev
        if device not in rates:
            share = sum(item <= blocks.dense for item in each.places) / (blocks.dense + 1)  # tables are seldom read
            rates[device] = probes.drive_speed(paths).bytes_per_second * share
    if quant in (None, manifest.quant):
        return _Subject(manifest.quant, forecast.shape_of_files(blocks), sum(rates.values()))
    if METADATA_FILE in manifest.stamps:
        raise ColibriError(f"{folder} is already converted to {manifest.quant}. For --quant, plan its source")
    assert quant
    return _Subject(quant, forecast.shape_after_pull(manifest, quant), sum(rates.values()))


def _of_hub(name: str, quant: str | None) -> _Subject:
    from colibrid.formats.blocks import Blocks
    from colibrid.hub.checkpoint import Repository
    from colibrid.hub.gguf import GgufRepository
    from colibrid.planning import forecast, probes

    repository = GgufRepository(name) if names_gguf(name) else Repository(name)
    models = find_home().models
    checkpoint = repository.manifest(models) if isinstance(repository, Repository) else repository.manifest
    if quant is None and (isinstance(repository, GgufRepository) or repository.is_container):
        quant = checkpoint.quant
        shape = forecast.shape_of_files(Blocks(checkpoint))
        largest = 0
    else:
        if quant is None:
            assert isinstance(repository, Repository)
            quant = default_quant(checkpoint, repository.documents())
        largest = max(each.size for each in checkpoint.stamps.values())
        shape = forecast.shape_after_pull(checkpoint, quant)
    folder = nearest_folder(models)
    rate = probes.empty_drive_speed(folder).bytes_per_second
    return _Subject(quant, shape, rate, repository.download_bytes, shutil.disk_usage(folder).free, largest)


def _find(model: str, quant: str | None, context: int | None, socket: Path | None) -> _Subject:
    from colibrid.formats.folders import model_path

    model = hub_id(model) or model
    is_name = "/" not in model and not Path(model).exists()
    try:
        # Only a name needs the daemon.
        with connect_or_start(socket) if is_name else connect(socket) as connection:
            info = connection.ask(protocol.Find(model), protocol.ModelInfo)
        if quant in (None, info.quant) or not is_hub_id(model):
            return _of_files(Path(info.path), info.mirrors, quant, context)
    except (NoDaemonError, UnknownModelError):
        if is_name:
            raise
    except ColibriError:  # it has been pulled more than once, and --quant says which is meant
        if not (quant and is_hub_id(model)):
            raise
    return _of_hub(model, quant) if is_hub_id(model) else _of_files(model_path(Path(model)), [], quant, context)


def _vram_line(found: "Forecast") -> str:
    budget = format_size(found.vram_budget_bytes)
    if not found.gpu_layers:
        return f"not used: {budget} holds no layer beside its KV state"
    layers = f"all {found.gpu_layers} layers run on the GPU"
    if found.cpu_layers:
        layers = f"{found.gpu_layers} layers run on the GPU and {found.cpu_layers} on the CPU"
    line = f"{layers}. Their dense weights take {format_size(found.vram_dense_bytes)} of {budget}"
    if found.experts.total:
        line += f", and {found.experts.vram} of {found.experts.total} experts fit beside them"
    return f"{line}: {found.vram_problem}" if found.vram_problem else line


def _experts_line(found: "Forecast") -> str:
    total = found.experts.total
    in_vram = found.experts.vram
    in_ram = found.experts.ram
    if not total:
        return "none: it is a dense model"
    if in_vram == total:
        return f"all {total} fit in VRAM, so none needs RAM"
    rest = total - in_vram
    of_which = f"the other {rest}" if in_vram else str(total)
    line = f"{in_ram} of {of_which} fit in RAM ({in_ram / rest:.0%}), in {format_size(found.cache_bytes)}"
    return line if in_ram == rest else f"{line}. All would fit there with --ram {format_flag(found.full_ram_bytes)}"


def _kept_bytes(found: "Forecast") -> int:
    return found.full_ram_bytes - found.context_bytes


def _fits_on_disk(subject: _Subject, found: "Forecast") -> bool:
    return subject.free_bytes is None or subject.shard_bytes + _kept_bytes(found) <= subject.free_bytes


def _lines(subject: _Subject, found: "Forecast", origin: str, memory_rate: float) -> list[tuple[str, str]]:
    from colibrid.policy.placement import SHORT_CONVERSATION_TOKENS

    lines = [("Budget", f"{format_size(found.ram_budget_bytes)} ({origin})")]
    lines += [("Dense", f"{format_size(found.dense_bytes)}, always in RAM")]
    lines += [("Context", f"{format_size(found.context_bytes)} of state for {found.context_tokens} tokens")]
    if found.vram_budget_bytes:
        lines += [("VRAM", _vram_line(found))]
    if found.fits:
        is_streamed = found.experts.ram + found.experts.vram < found.experts.total
        reads = f", reading {format_size(found.read_bytes_per_token)} a token" if is_streamed else ""
        lines += [("Experts", _experts_line(found))]
        displaced = ", in place of experts" if found.experts.total else ""
        kv = f"{format_size(found.kv_bytes_per_token)} a token{displaced}; {found.max_kv_tokens} would fit"
        lines += [("KV state", kv)]
        if found.window_bytes:
            lines += [("Windows", f"up to {format_size(found.window_bytes)} more, however long the conversation")]
        if found.recurrent_bytes:
            size = format_size(found.recurrent_bytes)
            lines += [("Recurrent", f"{size} of state for each snapshot, and twice that for an answer in progress")]
        lines += [("Speed", f"about {found.tokens_per_second:g} tokens/s once warm{reads}. This is an estimate")]
    else:
        title = "Experts" if found.experts.total else "Weights"
        fitting = found.max_kv_tokens - found.max_kv_tokens % protocol.KV_BLOCK_TOKENS
        shorter = f", or --context {fitting}" if fitting >= SHORT_CONVERSATION_TOKENS else ""
        lines += [(title, f"do not fit: the minimum is --ram {format_flag(found.min_ram_bytes)}{shorter}")]
    lines += [("Measured", f"memory {format_size(int(memory_rate))}/s, disk {format_size(int(subject.drive_rate))}/s")]
    if subject.free_bytes is not None:
        sizes = f"{format_size(subject.download_bytes)} to download, and {format_size(_kept_bytes(found))} to keep"
        verdict = "" if _fits_on_disk(subject, found) else ": too little"
        lines += [("Disk", f"{sizes}. {format_size(subject.free_bytes)} is free{verdict}")]
    return lines


@click.command(short_help="Show whether a model fits, and how fast it would be.")
@click.argument("model", shell_complete=complete_model)
@click.option(
    "--ram", metavar="SIZE", envvar="COLIBRI_RAM", callback=parsed_by(parse_size), help="Plan for this budget."
)
@click.option(
    "--vram", metavar="SIZE|auto", envvar="COLIBRI_VRAM", callback=parsed_by(parse_size_or_auto), help="And this VRAM."
)
@click.option("--quant", type=click.Choice(list(PRESETS)), help="Plan for a checkpoint as `pull` would convert it.")
@click.option("--context", type=click.IntRange(1, 1 << 30), metavar="N", help="Count the state of so many tokens.")
@cluster_option
@json_option
@socket_option
def plan(
    model: str,
    ram: int | None,
    vram: SizeOrAuto | None,
    quant: str | None,
    context: int | None,
    cluster: bool,
    as_json: bool,
    socket: Path | None,
) -> None:
    """Show how a model would share the budget, and estimate its speed. For a hub id, no weights are downloaded."""
    if cluster:
        from colibrid.cli.cluster_plan import plan_cluster

        for flag in ("ram", "vram", "quant"):
            if click.get_current_context().get_parameter_source(flag) == ParameterSource.COMMANDLINE:
                raise click.UsageError(
                    f"--cluster plans for the files and the daemons as they are, so leave out --{flag}"
                )
        plan_cluster(model, context, as_json, socket)
        return
    from colibrid.planning.forecast import forecast
    from colibrid.planning.probes import cpu, memory_bytes_per_second

    subject = _find(model, quant, context, socket)
    budget, origin = ram_budget(ram, socket)
    memory_rate = memory_bytes_per_second()
    vram_bytes = vram_budget(vram, socket)
    vram_rate, vram_origin = vram_speed() if vram_bytes else (0, "")
    found = forecast(subject.shape, budget, memory_rate, subject.drive_rate, vram_bytes, vram_rate or 1, cpu(), context)
    if as_json:
        rates = {"memory_bytes_per_second": int(memory_rate), "drive_bytes_per_second": int(subject.drive_rate)}
        rates["vram_bytes_per_second"] = vram_rate
        about = {"model": model, "quant": subject.quant, "download_bytes": subject.download_bytes}
        print_json(about | {"fits_on_disk": _fits_on_disk(subject, found)} | msgspec.structs.asdict(found) | rates)
    else:
        lines = [("Model", f"{model} at {subject.quant}"), *_lines(subject, found, origin, memory_rate)]
        if found.gpu_layers:
            caveat = "The GPU's part of the estimate has not been held to a real card"
            lines.append(("GPU", f"memory {format_size(vram_rate)}/s, {vram_origin}. {caveat}"))
        for title, text in lines:
            print(f"{title:9} {text}")
