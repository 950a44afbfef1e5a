"""The caller's end of the stages. A pass is handed to all of them at once, and Ray takes it from each to the next."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from colibri_client.distributed.messages import Pass, SentChunk
from colibri_client.distributed.stage import Stage, StageFacts
from colibri_client.engine.capacity import Capacity
from colibri_client.engine.engine import Spent
from colibri_client.engine.node_views import NodeView
from colibri_client.runtime.batch import Carried
from colibrid.cluster.actors import Call, Cluster
from colibrid.cluster.placement import Placement

LOOK_SECONDS = 1


class Pipeline:
    def __init__(self, socket: Path, name: str) -> None:
        """Place the model, fetch what is lacking, and load each stage."""
        self.spent = Spent()  # by all stages, on the passes that have come back
        with ExitStack() as on_failure:
            self._cluster = cluster = on_failure.enter_context(closing(Cluster(Stage)))
            with closing(Placement(cluster, socket, name, is_plan=False)) as placement:
                placement.carry_out()
            self.ends = placement.ends
            self.stages = placement.stages()
            self.caller_key = placement.caller.key
            self._names = {member: holding.name for member, holding in placement.holdings.items() if holding}
            cluster.keep_only([member for member, _ in self.stages])
            opening = [member.send("open", self._names[member], layers) for member, layers in self.stages]
            self.facts: list[StageFacts] = cluster.results(opening)
            self.ask_capacities()
            on_failure.pop_all()

    def ask_capacities(self) -> None:
        answers: list[tuple[Capacity, bool]] = self.ask("capacity")
        self.capacities = [capacity for capacity, _ in answers]
        self.prefers_long_chunks = any(prefers for _, prefers in answers)

    def tell(self, method: str, *arguments: object) -> list[Call]:
        return [member.send(method, *arguments) for member, _ in self.stages]

    def ask(self, method: str, *arguments: object) -> list[Any]:
        """This waits for the passes that are on their way."""
        return self._cluster.results(self.tell(method, *arguments))

    def abandon(self, sequence: int) -> None:
        for member, _ in self.stages:
            member.send_at_once("abandon", sequence)

    def route(self, results: list[str]) -> None:
        """Call this before the first pass. `results` names the values that the caller needs of the last stage."""
        for number, (member, _) in enumerate(self.stages, 1):
            member.send("pass_on", {*results, *(name for facts in self.facts[number:] for name in facts.received)})

    def send(self, chunks: list[SentChunk], carried: Carried) -> "SentPass":
        calls: list[Call] = []
        message = Pass(chunks, carried, Spent(), [sys.maxsize] * len(chunks)).encode()
        for member, _ in self.stages:
            calls.append(member.send("forward", calls[-1].reference if calls else message))
        return SentPass(self, calls, len(chunks))

    def receive(self, calls: list[Call], check: Callable[[], None] | None) -> Pass:
        outcome = Pass.decode(self._cluster.result(*calls, check=check))
        self.spent = self.spent.plus(outcome.spent)
        return outcome

    def look_at_others(self, with_experts: bool) -> list[NodeView]:
        """At the daemons of the stages, but not the caller's own. Any thread may call it, also during a pass."""
        others = [member for member, _ in self.stages if member.key != self.caller_key]
        calls = [member.send_at_once("look", self._names[member], with_experts) for member in others]
        return [NodeView(member.name, *view) for member, view in self._cluster.answers_within(LOOK_SECONDS, calls)]

    def close(self) -> None:
        self._cluster.close()


class SentPass:
    def __init__(self, pipeline: Pipeline, calls: list[Call], chunks: int) -> None:
        self.is_shared = chunks > 1
        self._pipeline = pipeline
        self._calls = calls
        self._outcome: Pass | None = None

    def outcome(self, check: Callable[[], None] | None) -> Pass:
        """It waits for the last stage."""
        self._outcome = self._outcome or self._pipeline.receive(self._calls, check)
        return self._outcome
