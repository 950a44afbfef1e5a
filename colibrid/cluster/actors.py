"""One client's actors: one on each machine of the cluster. They end with the client, and the daemons stay warm."""

import functools
import logging
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, cast

from colibri_kernels import KernelError
from colibrid.cluster import membership, state
from colibrid.cluster.node import Node, NodeInfo, versions
from colibrid.common.durations import parse_duration
from colibrid.common.errors import ColibriError, NodeLostError, StageFullError
from colibrid.common.os_errors import describe

log = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_VARIABLE = "COLIBRI_CLUSTER_TIMEOUT"
PING_SECONDS = 1  # A pass may take minutes, so a machine that is silent for this long is asked if it is still there.
CLOSE_SECONDS = 3
MAX_TIMEOUT_SECONDS = 3600
_CONTROL = "control"  # the actor's second thread
_DRIVER_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # as of a pass that was abandoned
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "2000000000",  # After it, Ray would end this process.
}
_connecting = threading.Lock()
_joined: list[state.Membership] = []  # this machine's, as of when this process connected to Ray


def timeout_seconds() -> float:
    """How long a machine may leave a ping unanswered."""
    try:
        return min(max(1, parse_duration(os.environ.get(TIMEOUT_VARIABLE) or "20s")), MAX_TIMEOUT_SECONDS)
    except ColibriError as error:
        raise ColibriError(f"{TIMEOUT_VARIABLE}: {error}") from error


def _in_time(work: Callable[[], T], seconds: float) -> T:
    """For Ray's calls that wait for its head, for ever if that is gone."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="colibri-ray", daemon=True).start()
    return future.result(seconds)


def _has_joined_anew() -> bool:
    """Ray would show the old token to the new cluster, and then end this process."""
    return bool(_joined) and state.read_membership() not in (None, *_joined)


def _choose_cluster() -> tuple[str, dict[str, str]]:
    """Its address, and Ray's options for finding this machine's node."""
    address = os.environ.get("RAY_ADDRESS")
    own = state.read_membership()
    if own and address in (None, "", own.address):
        if not membership.is_running(own):
            again = "`colibrid cluster start`" if own.is_head else "the line that joins it"
            raise ColibriError(f"this machine is no longer part of the cluster at {own.address}. Run {again} again")
        os.environ.pop("RAY_AUTH_TOKEN", None)
        os.environ.update(membership.authentication() | membership.NO_METRICS)
        return own.address, {"_node_ip_address": own.host, "_temp_dir": f"{own.scratch}/ray"}
    if not address:
        raise ColibriError("this machine is in no cluster. Run `colibrid cluster start` or `join`, or set RAY_ADDRESS")
    return address, {}


def connect_to_ray() -> ModuleType:
    """Ray reads its settings as it is imported, and keeps them for the life of the process."""
    membership.require_ray()
    with _connecting:
        if _has_joined_anew():
            raise ColibriError("this machine has left its cluster since this program started. Start the program again")
        address, options = _choose_cluster()
        if address != "auto":
            host, port = membership.parse_address(address)
            membership.reach(host, port)
            if host == membership.LOOPBACK:  # or Ray would use an address of the network in its place
                os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        for name, value in _DRIVER_SETTINGS.items():
            os.environ.setdefault(name, value)
        import ray

        if not ray.is_initialized():
            _initialise(ray, address, options)
            _joined.extend(filter(None, [state.read_membership()] if options else []))
        return cast("ModuleType", ray)


def _initialise(ray: ModuleType, address: str, options: dict[str, str]) -> None:
    # Ray has no switch for this. It would print its notices on stdout, in the middle of an answer.
    ray._private.worker.listen_error_messages = lambda *_: None
    # Nor for this. Every actor would import from this process's working folder, whatever lies there.
    job = ray.job_config.JobConfig()
    job._runtime_env_has_working_dir = lambda: True
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, job_config=job, logging_level=logging.CRITICAL, log_to_driver=False, **options)
    except ray.exceptions.AuthenticationError as error:
        raise ColibriError(
            f"the cluster at {address} refuses this client: it has no token, or a wrong one. Join it with the line "
            "that `colibrid cluster start` printed, or set Ray's RAY_AUTH_MODE and RAY_AUTH_TOKEN_PATH"
        ) from error
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise ColibriError(f"can't use the Ray cluster at {address}: {error}") from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)


class Call(NamedTuple):
    member: "Member"
    reference: Any  # to its result, which may be an argument of another call


class Member:
    """A machine, and this client's actor there. Its calls run in the order in which they are sent."""

    info: NodeInfo

    def __init__(self, actor: Any, name: str, address: str) -> None:
        self.actor = actor
        self.name = name
        self.address = address

    @property
    def key(self) -> str:
        return self.info.record.key

    def send(self, method: str, *arguments: object) -> Call:
        return Call(self, getattr(self.actor, method).remote(*arguments))

    def send_at_once(self, method: str, *arguments: object) -> Call:
        """It doesn't wait for the calls before it."""
        return Call(self, getattr(self.actor, method).options(concurrency_group=_CONTROL).remote(*arguments))


class Cluster:
    def __init__(self, actor_class: type[Node] = Node) -> None:
        self._timeout = timeout_seconds()
        self._ray = connect_to_ray()
        self._loss: NodeLostError | None = None
        self.members: list[Member] = []
        self.silent: list[Member] = []  # Ray lists them, but they don't answer
        try:
            self.members = _in_time(functools.partial(self._start_actors, actor_class), self._timeout)
        except TimeoutError:
            raise ColibriError(f"the cluster's head has not answered in {self._timeout:g} s") from None
        try:
            self._greet()
        except BaseException:
            self.close()
            raise

    def _start_actors(self, actor_class: type[Node]) -> list[Member]:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        remote = self._ray.remote(num_cpus=0, concurrency_groups={_CONTROL: 1}, enable_task_events=False)(actor_class)
        members = []
        for node in self._ray.nodes():
            if node["Alive"]:
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                actor = remote.options(scheduling_strategy=there).remote()
                members.append(Member(actor, node["NodeManagerHostname"], node["NodeManagerAddress"]))
        return members

    def _greet(self) -> None:
        """Leave out the machines that don't answer, and refuse any that would answer differently."""
        deadline = time.monotonic() + 2 * self._timeout  # A process has to start first.
        ours = versions()
        theirs = self._answers([member.send("versions") for member in self.members], deadline)
        alike = [member for member in theirs if theirs[member]["cluster protocol"] == ours["cluster protocol"]]
        by_key = {}  # Two of Ray's nodes may share one home.
        for member, info in self._answers([member.send("describe") for member in alike], deadline).items():
            member.info, member.name = info, info.record.name
            by_key[member.key] = member
        names = Counter(member.name for member in by_key.values())
        for member in by_key.values():
            if names[member.name] > 1:
                member.name += f"-{member.key[:4]}"
        for member, found in theirs.items():
            for what, version in ours.items():
                if found[what] != version:
                    raise ColibriError(
                        f"{member.name} ({member.address}) has version {found[what]} of the {what}, and this machine "
                        f"{version}. Install the same colibrid on both, and have it leave and join again"
                    )
        self.silent = [member for member in self.members if not hasattr(member, "info")]
        self.keep_only(sorted(by_key.values(), key=lambda member: member.key))

    def keep_only(self, members: list[Member]) -> None:
        self._kill([member for member in self.members if member not in members])
        self.members = members

    def _answers(self, calls: list[Call], deadline: float) -> dict[Member, Any]:
        answers = {}
        for member, reference in calls:
            try:
                answers[member] = self._get(reference, deadline)
            except self._ray.exceptions.RayError as error:
                if "No module named 'colibri" in str(error):
                    raise ColibriError(f"{member.name} ({member.address}) lacks colibrid. Install it there") from error
                is_silent = isinstance(error, self._ray.exceptions.GetTimeoutError)
                reason = _reason(error) or ("it does not answer" if is_silent else _last_line(error))
                log.warning("Warning: %s (%s) is left out: %s.", member.name, member.address, reason)
        return answers

    def result(self, *chain: Call, check: Callable[[], None] | None = None) -> Any:
        """That of the last call, which may take the result of the one before it. `check` may raise, to stop waiting."""
        while True:
            if self._loss:
                raise self._loss
            try:
                return self._ray.get(chain[-1].reference, timeout=PING_SECONDS)
            except self._ray.exceptions.GetTimeoutError:
                if check:
                    check()
                self._require_all()
            except self._ray.exceptions.RayError as error:
                self._require_all()  # A machine that is gone explains any other failure.
                raise self._first_failure(chain) from error

    def results(self, calls: Sequence[Call]) -> list[Any]:
        return [self.result(call) for call in calls]

    def answers_within(self, seconds: float, calls: list[Call]) -> list[tuple[Member, Any]]:
        """Those that fail or take longer are left out."""
        deadline = time.monotonic() + seconds
        answers = []
        for member, reference in calls:
            with suppress(self._ray.exceptions.RayError):
                answers.append((member, self._get(reference, deadline)))
        return answers

    def _get(self, reference: Any, deadline: float) -> Any:
        return self._ray.get(reference, timeout=max(0.1, deadline - time.monotonic()))

    def _first_failure(self, chain: Sequence[Call]) -> Exception:
        for member, reference in chain:
            try:
                self._ray.get(reference, timeout=self._timeout)
            except self._ray.exceptions.RayError as error:
                if reason := _reason(error):
                    is_full = isinstance(error.cause, StageFullError)
                    return (StageFullError if is_full else ColibriError)(f"on {member.name}: {reason}")
                is_ours = isinstance(error, self._ray.exceptions.RayTaskError)
                return error if is_ours else self._lose(member, "its answer was lost")
        return self._lose(chain[-1].member, "its answer was lost")

    def _require_all(self) -> None:
        deadline = time.monotonic() + self._timeout
        for member, reference in [member.send_at_once("ping") for member in self.members]:
            try:
                self._get(reference, deadline)
            except self._ray.exceptions.GetTimeoutError:
                raise self._lose(member, f"it has not answered in {self._timeout:g} s") from None
            except self._ray.exceptions.RayError as error:
                raise self._lose(member, "its daemon has ended" if _reason(error) else "it is gone") from error

    def _lose(self, member: Member, reason: str) -> NodeLostError:
        self._loss = NodeLostError(f"lost {member.name} ({member.address}): {reason}")
        return self._loss

    def _kill(self, members: list[Member]) -> None:
        with suppress(TimeoutError, self._ray.exceptions.RayError):
            _in_time(lambda: [self._ray.kill(member.actor) for member in members], CLOSE_SECONDS)

    def close(self) -> None:
        members, self.members = self.members, []
        if members and self._ray.is_initialized() and not _has_joined_anew():
            if not self._loss:  # so that the daemons have heard all, and have let go, before the next client comes
                closing = [member.send("close").reference for member in members]
                self._ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)
            self._kill(members)
        self._loss = self._loss or NodeLostError("this client has left the cluster")


def _reason(error: Exception) -> str:
    """What an actor's failure means for the user. It is empty for one of Ray's own."""
    cause = getattr(error, "cause", None)
    if isinstance(cause, OSError):
        return describe(cause)
    if isinstance(cause, MemoryError):
        return "it is out of memory"
    return str(cause) if isinstance(cause, ColibriError | KernelError) else ""


def _last_line(error: Exception) -> str:
    """Ray's messages end with the actor's traceback, if there is one."""
    return str(error).strip().rpartition("\n")[2].rstrip(".")
