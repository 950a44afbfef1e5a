"""Whole processes: how soon they answer, and how two of them share the cores."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from benchmarks import contenders
from benchmarks.latency import command, seconds_to_first_byte
from benchmarks.matches import ROUNDS
from benchmarks.setting import SETTLE_SECONDS, Setting, own_process, spread, verdict

FIRST_TOKEN_TARGET, STATUS_TARGET, COMPILE_TARGET, SHARING_TARGET = 0.4, 0.4, 40, 0.9
SHARING_TOKENS, COMPILE_ROUNDS = 256, 3


def _judge(title: str, seconds: list[float], target: float) -> bool:
    print(f"{title}: {spread(seconds)} s, target {target} {verdict(median(seconds) <= target)}", flush=True)
    return median(seconds) <= target


def _first_run(arguments: list[str]) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return seconds_to_first_byte(["env", f"CACHE_DIRECTORY={cache}", *arguments])


def _sharing(setting: Setting) -> bool:
    """Each has its own text, and asks for every core."""
    prose, ratios = setting.prose(), []
    texts = [[[token] for token in prose[start : start + SHARING_TOKENS]] for start in (0, 1000)]
    with ExitStack() as resources, ThreadPoolExecutor(2) as threads:
        clients = [own_process(resources) for _ in texts]

        def decode(client: int) -> None:
            clients[client](contenders.time_ours, "granite", setting.threads, texts[client])

        def seconds(*together: int) -> float:
            started = time.perf_counter()
            list(threads.map(decode, together))
            return time.perf_counter() - started - SETTLE_SECONDS

        seconds(0, 1)
        for _ in range(setting.rounds or ROUNDS):
            first, both, second = seconds(0), seconds(0, 1), seconds(1)
            ratios.append((first + second) / both)
    is_met = median(ratios) >= SHARING_TARGET
    print(f"two clients at once, in total: {spread(ratios)} of one alone, target {SHARING_TARGET} {verdict(is_met)}")
    return is_met


def run(setting: Setting) -> bool:
    rounds, options = setting.rounds or ROUNDS, ("--max-tokens=8", f"--threads={setting.threads}")
    answer = command("colibri-client", "run", "granite", "Why is the sky blue?", *options)
    answers, statuses = (
        [seconds_to_first_byte(each) for _ in range(rounds + 1)][1:] for each in (answer, command("colibrid", "status"))
    )
    first_runs = [_first_run(answer) for _ in range(min(rounds, COMPILE_ROUNDS))]
    results = [
        _judge("run, to its first token", answers, FIRST_TOKEN_TARGET),
        _judge("status", statuses, STATUS_TARGET),
        _judge("a first-ever run, which compiles its kernels", first_runs, COMPILE_TARGET),
    ]
    return all([*results, _sharing(setting)])
