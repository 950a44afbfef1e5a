"""Placing a model on a cluster: finding who has what, choosing the split, and fetching what each machine lacks."""

import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from colibrid.cluster import state
from colibrid.cluster.actors import Cluster, Member
from colibrid.cluster.extents import Extent, batches, extents_of
from colibrid.cluster.node import Holding, Node, NodeInfo
from colibrid.cluster.split import Machine, Splitter
from colibrid.cluster.state import Assignment
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_size
from colibrid.common.terminal import progress_bar, say


def latest_splits(members: list[Member]) -> dict[str, state.Split]:
    """Every machine remembers the splits that it was part of, so they outlast the cluster."""
    known = [pair for member in members for pair in member.info.splits.items()]
    return dict(sorted(known, key=lambda pair: pair[1].saved_at))


def describe_layers(layers: range) -> str:
    return f"layer {layers.start}" if len(layers) == 1 else f"layers {layers.start} to {layers.stop - 1}"


class Placement:
    """The caller's own files count as one more copy. In what follows, the member None stands for them."""

    def __init__(self, cluster: Cluster, socket: Path | None, name: str, is_plan: bool) -> None:
        """A plan compares no weights, for which a model may have to be read whole."""
        self._cluster = cluster
        self._own = Node(socket)
        try:
            self._choose(name, is_plan)
        except BaseException:
            self.close()
            raise

    def _choose(self, name: str, is_plan: bool) -> None:
        cluster = self._cluster
        self._own_info = self._own.describe()
        self.content = content = self._own.identify(name, with_weights=not is_plan)
        assert self._own.files
        self.files = self._own.files
        self.splitter = Splitter(self.files.manifest)
        found = cluster.results([member.send("find", content) for member in cluster.members])
        self.holdings: dict[Member | None, Holding | None] = {None: Holding(name, self.files.layers, True)}
        self.holdings.update(zip(cluster.members, found, strict=True))
        self.caller = self._machine(self._own_info, None)
        self.machines = {member: self._machine(member.info, member) for member in cluster.members}
        old = latest_splits(cluster.members).get(content.structure)
        self._old = old.stages if old else []
        self.split = self.splitter.choose([*self.machines.values()], self._old, self._is_in_use())

    def _machine(self, info: NodeInfo, member: Member | None) -> Machine:
        ram = info.status.ram.budget_bytes
        if member and member.key == self._own_info.record.key:  # its daemon also has the embeddings and the head
            ram -= self.splitter.estimate(self.caller, self.splitter.ends).min_ram_bytes
        vram = 0 if info.status.vram.problem else info.status.vram.budget_bytes
        return Machine(info.record.key, ram, vram, info.record.rates, info.free_disk_bytes, self._held(member))

    def _held(self, member: Member | None) -> frozenset[int]:
        holding = self.holdings[member]
        return holding.layers if holding else frozenset()

    def _is_in_use(self) -> bool:
        return any(
            holding and any(client.model == holding.name for client in member.info.status.clients)
            for member, holding in self.holdings.items()
            if member
        )

    @property
    def ends(self) -> range:
        """The caller's stage: the embeddings, the head and any MTP layer."""
        return range(self.splitter.depth, self.splitter.depth + 1)

    def stages(self) -> list[tuple[Member, range]]:
        if self.split is None:
            raise ColibriError(self.shortfall())
        by_key = {member.key: member for member in self.machines}
        return [(by_key[each.key], each.layers) for each in self.split]

    def shortfall(self) -> str:
        whole = self.splitter.load_of(range(self.splitter.depth))
        rooms = [
            f"{member.name} has {format_size(max(0, machine.ram_bytes))} of RAM "
            f"and {format_size(machine.free_disk_bytes)} of disk"
            for member, machine in self.machines.items()
        ]
        in_ram, on_disk = (format_size(int(whole.dense + more)) for more in (whole.state, whole.experts))
        return (
            f"{self.content.name} doesn't fit the cluster. Its layers need over {in_ram} of RAM, and {on_disk} of disk "
            f"where they aren't yet. {'; '.join(rooms) or 'No machine answers'}. "
            "Add a machine, or give a daemon more --ram"
        )

    def lacking(self, member: Member | None, layers: range) -> list[range]:
        """Of these layers, those that the member must fetch, in the parts that can be fetched alone."""
        edges = [edge for edge in [*self.splitter.edges, self.ends.stop] if layers.start <= edge <= layers.stop]
        return [range(start, stop) for start, stop in itertools.pairwise(edges) if start not in self._held(member)]

    def carry_out(self) -> None:
        """Bring every machine its layers, and have them all remember the split."""
        stages = self.stages()
        if self.split != self._old:
            shares = ", ".join(f"{describe_layers(layers)} on {member.name}" for member, layers in stages)
            say(f"Splitting {self.content.name}: {shares}.")
            assignments = [Assignment(member.key, layers.start, layers.stop) for member, layers in stages]
            split = state.Split(state.FORMAT_VERSION, self.content.name, assignments, time.time())
            self._cluster.results([each.send("remember", self.content.structure, split) for each in self.machines])
        for member, layers in [*stages, (None, self.ends)]:
            if parts := self.lacking(member, layers):
                self._fetch(member, parts)

    def _start(self, member: Member | None, method: str, *arguments: object) -> Callable[[], Any]:
        """Call a method of the member's files. The function that is returned waits for its result."""
        if member:
            return functools.partial(self._cluster.result, member.send("on_files", method, *arguments))
        result = self._own.on_files(method, *arguments)
        return lambda: result

    def _fetch(self, target: Member | None, parts: list[range]) -> None:
        name = self.content.name
        where = target.name if target else "this machine"
        holding = self.holdings[target]
        if target and not holding:
            holding = self.holdings[target] = self._cluster.result(target.send("create", name, self.files.skeleton()))
        assert holding
        if not holding.is_stored_alike:
            raise ColibriError(f"{where} has layers of {name} in other files. Run `colibrid rm {holding.name}` there")
        loads = [self.splitter.ends if part == self.ends else self.splitter.load_of(part) for part in parts]
        total = int(sum(load.dense + load.experts for load in loads))
        say(f"Fetching {format_size(total)} of {name} to {where}.")
        with progress_bar("Fetching", total) as advance:
            for part in parts:
                extents = extents_of(self.files.blocks, part)
                lacking = self._start(target, "lacking", extents)()
                advance(_bytes_in(extents) - _bytes_in(lacking))
                self._copy(target, part, lacking, advance)
                self._start(target, "finish", part)()

    def _copy(self, target: Member | None, part: range, extents: list[Extent], advance: Callable[[int], None]) -> None:
        sources = [
            member
            for member, holding in self.holdings.items()
            if holding and holding.is_stored_alike and part.start in holding.layers
        ]
        hub = self.files.hub
        if extents and not sources and not hub:
            what = "the head" if part == self.ends else describe_layers(part)
            raise ColibriError(f"no machine of the cluster has {what} of {self.content.name}. Pull it again on one")
        writing = None
        for batch in batches(extents):  # The next is read while the last is written.
            if sources:
                origin = sources[0].name if sources[0] else "the caller's files"
                data = self._start(sources[0], "read", batch)()
            else:
                origin = "the hub"
                data = self._start(None, "download", batch, hub)()
            if writing:
                writing()
            writing = self._start(target, "write", batch, data, origin)
            advance(_bytes_in(batch))
        if writing:
            writing()

    def close(self) -> None:
        self._own.close()


def _bytes_in(extents: list[Extent]) -> int:
    return sum(extent.nbytes for extent in extents)
