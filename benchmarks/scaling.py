"""Ten times the prompt, the experts and the saved prompts: does anything grow faster than it must?"""

import re
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from benchmarks.grid import write_grid
from benchmarks.replay import NoMemory
from benchmarks.setting import Setting, colibrid, own_process, verdict
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import Report
from colibrid.common.sizes import MIB
from colibrid.ipc import protocol
from colibrid.ipc.connection import connect
from colibrid.policy.placement import Placement
from colibrid.policy.slabs import ExpertCache

SLACK = 1.5  # over the growth that the work calls for
Figures = dict[str, tuple[float, int]]  # each with the power of the size that it must grow by


def _own_mib(pid: int | str = "self") -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _answer(runner: Runner, prompt: list[int], prompt_cache: bool = True) -> Report:
    list(runner.generate(prompt, {"max_tokens": 1, "prompt_cache": prompt_cache}, report := Report()))
    return report


def _prompt(setting: Setting, tokens: int) -> Figures:
    with closing(Runner("granite", None, None, setting.threads, None)) as runner:
        _answer(runner, setting.prose()[:512], prompt_cache=False)
        report = _answer(runner, setting.prose()[:tokens], prompt_cache=False)
        return {
            "attention, s": (report.attention_seconds, 2),
            "all else, s": (report.prefill_seconds - report.attention_seconds, 1),
            "the client's own memory, MiB": (_own_mib(), 0),
        }


def _seconds_per_miss(layers: int, experts: int) -> float:
    """The policy alone, with a twentieth of the experts cached."""
    cache = ExpertCache(1, [2 * MIB] * layers * experts, layers)
    random = np.random.default_rng(0)
    misses = 0
    placement = Placement(layers * experts // 20 * 2 * MIB, NoMemory())
    cache.users = 1
    placement.admit(cache)
    routing = [(x % layers * experts + random.choice(experts, 8, replace=False)).tolist() for x in range(20 * layers)]
    started = time.perf_counter()
    for chosen in routing:
        placement.learn(cache, 1, chosen, [1] * 8)
        misses += sum(not cache.has_slot(expert) and placement.place(cache, expert) for expert in chosen)
    return (time.perf_counter() - started) / misses


def _experts(setting: Setting, count: int) -> Figures:
    write_grid(setting.home / "grid", setting.checkpoint, 76, count // 76)
    adding = _seconds(lambda: colibrid("add", setting.home / "grid", "--name=grid"))
    loading = _seconds(lambda: Runner("grid", None, None, 1, None).close())
    with connect() as daemon:
        memory = _own_mib(daemon.daemon_pid)
    return {
        "add, s": (adding, 1),
        "load, s": (loading, 1),
        "the daemon's own memory, MiB": (memory, 1),
        "the policy's time for a miss, ms": (1e3 * _seconds_per_miss(76, count // 76), 1),
    }


def _saved(setting: Setting, count: int) -> Figures:
    write_grid(setting.home / "grid", setting.checkpoint, 2, 8)
    colibrid("add", setting.home / "grid", "--name=grid")
    prompts = np.random.default_rng(0).integers(1000, size=(count, 257)).tolist()
    with closing(Runner("grid", None, None, 1, None)) as runner:
        saving = [_seconds(lambda prompt=prompt: _answer(runner, prompt)) for prompt in prompts]
    colibrid("stop")
    starting = _seconds(lambda: colibrid("serve", "--detach"))
    with closing(Runner("grid", None, None, 1, None)) as runner, connect() as daemon:
        reports = [_answer(runner, prompt) for prompt in prompts[:50]]
        assert all(report.cached_tokens == 256 for report in reports)
        return {
            "a new prompt, ms": (1e3 * np.median(saving[-50:]), 0),
            "a saved one, ms": (1e3 * np.median([report.prefill_seconds for report in reports]), 0),
            "status, ms": (
                1e3 * min(_seconds(lambda: daemon.ask(protocol.GetStatus(), protocol.Status)) for _ in "123"),
                0,
            ),
            "starting the daemon, s": (starting, 1),
            "kv list, ms": (1e3 * _seconds(lambda: daemon.ask(protocol.ListKV(), protocol.KVListing)), 1),
            "the daemon's own memory, MiB": (_own_mib(daemon.daemon_pid), 1),
        }


def run(setting: Setting) -> bool:
    results = []
    for title, measure, size in (
        ("prompt tokens", _prompt, 1024),
        ("experts", _experts, 1976),
        ("saved prompts", _saved, 200),
    ):
        both = []
        for count in (size, 10 * size):
            colibrid("serve", "--detach", "--no-preload")
            with ExitStack() as resources:
                both.append(own_process(resources)(measure, setting, count))
            if (setting.home / "grid").exists():
                colibrid("rm", "grid")
                shutil.rmtree(setting.home / "grid")
            colibrid("stop")
        print(f"{size} and {10 * size} {title}", flush=True)
        for name, (small, power) in both[0].items():
            large = both[1][name][0]
            results.append(large / small <= SLACK * 10**power)
            print(
                f"    {name}: {small:.2f} and {large:.2f}, {large / small:.1f}x for {10**power}x {verdict(results[-1])}"
            )
    return all(results)
