"""`cluster`: several machines that run one model."""

import os
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_size
from colibrid.common.terminal import json_option, print_json, say
from colibrid.ipc.protocol import ON_DISK

if TYPE_CHECKING:
    from colibrid.cluster.actors import Cluster, Member
    from colibrid.cluster.state import Split

DEFAULT_PORT = 6390
MAX_NAME = 40


def _check_name(_: click.Context, __: click.Parameter, name: str | None) -> str | None:
    if name is not None and not (name.strip() and name.isprintable() and len(name) <= MAX_NAME):
        raise click.BadParameter(f"a name has 1 to {MAX_NAME} printable characters")
    return name


name_option = click.option("--name", callback=_check_name, help="What messages call this machine. [default: its own]")


@click.group()
def cluster() -> None:
    """Share a model's layers among several machines. Then give --cluster to run, chat, batch, serve or plan."""


def _measure(name: str | None) -> None:
    from colibrid.cli import machine
    from colibrid.cluster import state
    from colibrid.planning.forecast import BANDWIDTH_USED
    from colibrid.planning.vram_split import TYPICAL_VRAM_RATE, VRAM_BANDWIDTH_USED

    found = machine.measure(None, None)
    memory = BANDWIDTH_USED * found.memory_bytes_per_second
    vram = VRAM_BANDWIDTH_USED * (found.vram_bytes_per_second or TYPICAL_VRAM_RATE)
    state.write_node(state.Rates(int(memory), int(vram), found.drive_bytes_per_second), name)


@cluster.command(hidden=True)
def measure() -> None:
    """For a machine of a Ray cluster that we did not start."""
    _measure(None)


def _prepare(name: str | None) -> None:
    from colibrid.ipc.launch import connect_or_start

    connect_or_start().close()
    _measure(name)


@cluster.command()
@click.option("--host", help="This machine's address, as the others reach it. [default: loopback only]")
@click.option("--port", type=click.IntRange(0, 65535), help=f"0 takes a free one. [default: {DEFAULT_PORT}]")
@name_option
def start(host: str | None, port: int | None, name: str | None) -> None:
    """Start a cluster with this machine as its head, and print the line that joins it.

    Whoever has that line can run any code on every machine of the cluster.
    """
    from colibrid.cluster import membership, state

    membership.require_ray()
    own = membership.current()
    if own and not own.is_head:
        raise ColibriError(f"this machine has joined {own.address}. Run `colibrid cluster leave` first")
    if own and ((host and membership.resolve(host) != own.host) or (port and not own.address.endswith(f":{port}"))):
        raise ColibriError(f"a cluster is running at {own.address}. Run `colibrid cluster leave` first")
    if not own:
        _prepare(name)
        own = membership.start(host or membership.LOOPBACK, DEFAULT_PORT if port is None else port)
    if own.host == membership.LOOPBACK:
        say("The cluster is running, on loopback only: for other machines, start it with --host. This line joins it:")
    else:
        say("The cluster is running. Its traffic is not encrypted. Keep this line secret, and run it on the others:")
    print(f"{membership.TOKEN_VARIABLE}={state.token_path().read_text()} colibrid cluster join {own.address}")


@cluster.command()
@click.argument("address")
@name_option
def join(address: str, name: str | None) -> None:
    """Join the cluster at ADDRESS, with the token in COLIBRI_CLUSTER_TOKEN. `cluster start` prints the whole line."""
    from colibrid.cluster import membership

    membership.require_ray()
    token = os.environ.pop(membership.TOKEN_VARIABLE, "").strip()  # The daemon must not inherit it.
    if not (token and token.isascii() and token.isprintable()):
        raise ColibriError(f"{membership.TOKEN_VARIABLE} has no token. Use the whole line that `cluster start` printed")
    if own := membership.current():
        raise ColibriError(f"this machine is in the cluster at {own.address}. Run `colibrid cluster leave` first")
    membership.reach(*membership.parse_address(address))
    _prepare(name)
    say(f"Joined the cluster at {membership.join(address, token).address}.")


@cluster.command()
def leave() -> None:
    """Take this machine out of its cluster. If it is the head, the cluster ends. The daemon and all files stay."""
    from colibrid.cluster import membership

    own = membership.leave()
    if not own:
        say("This machine is in no cluster.")
    else:
        say(f"Ended the cluster at {own.address}." if own.is_head else f"Left the cluster at {own.address}.")


def _experts_in_memory(running: "Cluster", member: "Member", model: str, layers: range) -> int:
    if model not in {each.name for each in member.info.status.models}:
        return 0
    *_, snapshot = running.result(member.send_at_once("look", model, True))
    per_layer = len(snapshot.places) // max(1, len(snapshot.layers))
    return sum(place != ON_DISK for n, place in enumerate(snapshot.places) if snapshot.layers[n // per_layer] in layers)


def _node_report(running: "Cluster", member: "Member", splits: list["Split"]) -> dict[str, Any]:
    status = member.info.status
    stages = [
        {
            "model": split.model,
            "layers": [stage.start, stage.stop],
            "experts_in_memory": _experts_in_memory(running, member, split.model, stage.layers),
        }
        for split in splits
        for stage in split.stages
        if stage.key == member.key
    ]
    tiers = {"ram": status.ram, "vram": status.vram}
    return {"name": member.name, "address": member.address, **tiers, "clients": len(status.clients), "stages": stages}


@cluster.command()
@json_option
def status(as_json: bool) -> None:
    """Show the machines, and the layers that each has been given."""
    from colibrid.cluster.actors import Cluster
    from colibrid.cluster.placement import describe_layers, latest_splits

    with closing(Cluster()) as running:
        names = {model.name for member in running.members for model in member.info.status.models}
        by_name = {split.model: split for split in latest_splits(running.members).values() if split.model in names}
        members = sorted(running.members, key=lambda member: member.name)
        nodes = [_node_report(running, member, [*by_name.values()]) for member in members]
    if as_json:
        print_json({"nodes": nodes, "silent": [member.address for member in running.silent]})
        return
    for node in nodes:
        tiers = [(name, node[name.lower()]) for name in ("RAM", "VRAM") if node[name.lower()].budget_bytes]
        used = (f"{name} {format_size(tier.used_bytes)} of {format_size(tier.budget_bytes)}" for name, tier in tiers)
        print(f"{node['name']} ({node['address']}): {', '.join(used)}")
        for stage in node["stages"]:
            layers = describe_layers(range(*stage["layers"]))
            print(f"  {stage['model']}: {layers}, with {stage['experts_in_memory']} experts in memory")
