"""`plan --cluster`: how a model would be split, and about how fast it would be. It moves and fetches nothing."""

from contextlib import closing
from pathlib import Path
from typing import Any

from colibrid.cluster.actors import Cluster, Member
from colibrid.cluster.placement import Placement, describe_layers
from colibrid.cluster.split import HOP_SECONDS, Splitter
from colibrid.common.sizes import format_size
from colibrid.common.tasks import require_task
from colibrid.common.terminal import print_json
from colibrid.formats.context import require_context
from colibrid.formats.folders import documents_for
from colibrid.ipc import protocol
from colibrid.ipc.launch import connect_or_start
from colibrid.ipc.model_lookup import registered_name


def _stage_report(placement: Placement, splitter: Splitter, member: Member, layers: range) -> dict[str, Any]:
    machine = placement.machines[member]
    load = splitter.load_of(layers)
    estimate = splitter.estimate(machine, load)
    lacking = [splitter.load_of(part) for part in placement.lacking(member, layers)]
    return {
        "node": member.name,
        "layers": [layers.start, layers.stop],
        "ram_budget_bytes": int(machine.ram_bytes),
        "min_ram_bytes": int(estimate.min_ram_bytes),
        "dense_bytes": int(load.dense),
        "expert_bytes": int(load.experts),
        "cached_share": round(float(estimate.cached_share), 3),
        "fetch_bytes": int(sum(each.dense + each.experts for each in lacking)),
        "seconds_per_token": float(estimate.seconds),
    }


def _fits(stage: dict[str, Any]) -> bool:
    return bool(stage["min_ram_bytes"] <= stage["ram_budget_bytes"])


def _stage_line(stage: dict[str, Any]) -> str:
    line = f"{describe_layers(range(*stage['layers']))}: {format_size(stage['dense_bytes'])} dense"
    if not _fits(stage):
        return (
            f"{line}. With this context it needs {format_size(stage['min_ram_bytes'] - stage['ram_budget_bytes'])} more"
        )
    if stage["expert_bytes"]:
        line += f", and {stage['cached_share']:.0%} of {format_size(stage['expert_bytes'])} of experts fit"
    return f"{line}. It has to fetch {format_size(stage['fetch_bytes'])}" if stage["fetch_bytes"] else line


def _print_plan(placement: Placement, context: int | None, as_json: bool) -> None:
    splitter, name = Splitter(placement.files.manifest, context), placement.content.name
    stages = [_stage_report(placement, splitter, *stage) for stage in placement.stages()] if placement.split else []
    seconds = sum(stage["seconds_per_token"] + HOP_SECONDS for stage in stages)
    seconds += splitter.estimate(placement.caller, splitter.ends).seconds
    fits = bool(stages) and all(map(_fits, stages))
    speed = float(f"{1 / seconds:.2g}") if fits else 0.0
    if as_json:
        print_json({"model": name, "fits": fits, "stages": stages, "tokens_per_second": speed})
        return
    lines = [("Model", f"{name} at {placement.files.manifest.quant}")]
    lines += [(stage["node"], _stage_line(stage)) for stage in stages]
    lines += [("Here", f"the embeddings and the head: {format_size(splitter.ends.dense)}")]
    if fits:
        lines += [("Speed", f"about {speed:g} tokens/s once warm. This is an estimate")]
    elif not stages:
        lines += [("Layers", placement.shortfall())]
    width = max(9, *(len(title) for title, _ in lines))
    for title, text in lines:
        print(f"{title:{width}} {text}")


def plan_cluster(model: str, context: int | None, as_json: bool, socket: Path | None) -> None:
    with connect_or_start(socket) as connection:
        info = connection.ask(protocol.Find(registered_name(connection, model)), protocol.ModelInfo)
    require_task(info.name, info.task, "generation")
    with (
        closing(Cluster()) as cluster,
        closing(Placement(cluster, connection.path, info.name, is_plan=True)) as placement,
    ):
        if context:
            require_context(documents_for(placement.files.manifest)["config.json"], context, "this model")
        _print_plan(placement, context, as_json)
