"""A cluster without Ray, for quick tests: real stages and real daemons, whose calls run at once in this process."""

import os
import pickle
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from colibrid.cluster import state
from colibrid.common.errors import ColibriError, NodeLostError, StageFullError

RATES = state.Rates(10**10, 10**11, 10**9)


@contextmanager
def at_home(home):
    before = os.environ["COLIBRI_HOME"]
    os.environ["COLIBRI_HOME"] = str(home)
    try:
        yield
    finally:
        os.environ["COLIBRI_HOME"] = before


class Reference(NamedTuple):
    value: object = None
    error: Exception | None = None


class Call(NamedTuple):
    member: "Member"
    reference: Reference


class Machine:
    """Several may share a home, and so a daemon."""

    def __init__(self, name, home):
        self.name, self.home = name, home
        self.calls = []
        self.calls_left = None  # until it dies
        with at_home(home):
            state.write_node(RATES, name)

    @property
    def is_dead(self):
        return self.calls_left is not None and self.calls_left <= 0


class Member:
    address = "127.0.0.1"

    def __init__(self, machine, actor):
        self.machine, self.actor = machine, actor
        self.name = self.key = machine.name
        with at_home(machine.home):
            info = actor.describe()
        self.info = info._replace(record=replace(info.record, key=self.key))

    def send(self, method, *arguments):
        machine = self.machine
        machine.calls.append((method, *arguments))
        if machine.calls_left is not None:
            machine.calls_left -= 1
        if machine.is_dead:
            return Call(self, Reference(error=NodeLostError(f"lost {self.name}")))
        for each in arguments:
            if isinstance(each, Reference) and each.error:
                return Call(self, each)
        copied = pickle.loads(pickle.dumps([x.value if isinstance(x, Reference) else x for x in arguments]))
        try:
            with at_home(machine.home):
                return Call(self, Reference(getattr(self.actor, method)(*copied)))
        except ColibriError as error:
            kind = StageFullError if isinstance(error, StageFullError) else ColibriError
            return Call(self, Reference(error=kind(f"on {self.name}: {error}")))
        except AssertionError as error:  # as of a pass that follows a failed one
            return Call(self, Reference(error=error))

    send_at_once = send


def use(monkeypatch, machines):
    """The list may be changed later."""

    class Cluster:
        def __init__(self, actor_class):
            self.members = [Member(each, actor_class()) for each in machines if not each.is_dead]
            self._all = self.members

        def keep_only(self, members):
            self.members = members

        def result(self, *chain, check=None):
            if check:
                check()
            value, error = chain[-1].reference
            if error:
                raise error
            return value

        def results(self, calls):
            return [self.result(call) for call in calls]

        def close(self):
            for member in self._all:
                member.actor.close()

    monkeypatch.setattr("colibri_client.distributed.pipeline.Cluster", Cluster)
    if not state.read_node():
        state.write_node(RATES, "caller")
    return machines
