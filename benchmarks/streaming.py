"""A model larger than memory: widened Granite, 16 GB, with 9 GB and with 5 GB for everything."""

import itertools
import mmap
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click
import numpy as np

from benchmarks import contenders, replay, widening
from benchmarks.replay import steps_of
from benchmarks.setting import Setting, colibrid, own_process, require_agreement, spread, verdict
from colibrid.common.machine import available_memory
from colibrid.common.terminal import say
from colibrid.formats.converted import METADATA_FILE
from colibrid.formats.folders import read_manifest
from colibrid.ipc import protocol
from colibrid.ipc.connection import connect
from colibrid.planning import probes
from colibrid.policy.heat import History

MEMORIES = (9_000_000_000, 5_000_000_000)
BESIDE_THE_BUDGET_BYTES = 300_000_000  # for the daemon's and the client's own memory
OURS = ("wide-int4", "wide-q4_0")  # the second is the very file that llama.cpp gets
WARM_UP_TOKENS, TIMED_TOKENS = 12, 24
TARGET, BUSY_TARGET, EXCESS_TARGET, ROUNDS = 4.5, 0.85, 1.15, 3
PREFILL_TOKENS, PREFILL_TARGET = 512, 2
# Repacking would copy every weight into memory. The other settings don't show beside the reads.
PEER_SETTINGS = contenders.PeerSettings(flash_attention=True, repack=False, micro_batch=512)


def leave_only(nbytes: int) -> int:
    """Take the rest of the memory for this process's life, so that the page cache is limited too."""
    Path("/proc/self/oom_score_adj").write_text("1000")  # if anything must be killed, let it be this
    if (rest := available_memory()[0] - nbytes) > 0:
        _held.append(mmap.mmap(-1, rest, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    return available_memory()[0]


_held: list[mmap.mmap] = []


class _Turn(NamedTuple):
    timing: contenders.Timing
    replayed_bytes: float = 0  # that the policy alone, with no look-ahead, reads for the timed tokens
    all_bytes: int = 0  # since the daemon started


def _turn(who: str, setting: Setting, memory: int, timed: list[list[int]], warm_up: list[list[int]]) -> _Turn:
    """Each starts cold, in new processes, and gives all its memory back."""
    gguf = setting.home / "wide-q4_0.gguf"
    with ExitStack() as resources, gguf.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        call = own_process(resources)
        if who == "peer":
            return _Turn(call(contenders.time_peer, gguf, setting.threads, PEER_SETTINGS, timed, warm_up))
        colibrid("serve", "--detach", "--no-preload", f"--ram={memory - BESIDE_THE_BUDGET_BYTES}")
        resources.callback(colibrid, "stop")
        daemon = resources.enter_context(connect())
        before = daemon.ask(protocol.Inspect(who), protocol.Details)
        timing = call(contenders.time_ours, who, setting.threads, timed, warm_up)
        info, all_bytes = daemon.ask(protocol.Find(who), protocol.ModelInfo), contenders.read_by_daemon()
    steps = [
        step for x, counts in zip(warm_up + timed, timing.routing, strict=True) for step in steps_of(len(x), counts)
    ]
    misses, _ = replay.ours(steps, info.experts.ram, History(np.array(before.heat), before.heat_tokens))
    expert_bytes = sum(each.nbytes for each in read_manifest(Path(info.path)).experts[0].matrices.values())
    return _Turn(timing, misses[len(warm_up) * replay.LAYERS :].sum() * expert_bytes, all_bytes)


def _prepare(setting: Setting) -> None:
    if len(Path("/proc/swaps").read_text().splitlines()) > 1:
        raise click.ClickException("this suite needs swap to be off, or the memory that it holds would leave")
    wide, gguf = setting.home / "wide", setting.home / "wide-q4_0.gguf"
    say("Widening Granite for both engines: 33 GB of disk")
    if not (wide / METADATA_FILE).exists():
        widening.widen_ours(setting.granite, wide)
    if not gguf.exists():
        widening.widen_gguf(setting.path("Q4_0"), gguf)
    for name, path in zip(OURS, (wide, gguf), strict=True):
        colibrid("add", path, f"--name={name}")
    colibrid("stop")


def _contest(
    setting: Setting, memory: int, ours: Sequence[str], cases: Iterator[tuple[list[list[int]], list[list[int]]]]
) -> tuple[dict[str, list[_Turn]], list[float]]:
    """Everyone's turns, and the drive's rate in each round."""
    turns, drive_rates = defaultdict(list), []
    with ExitStack() as resources:
        left = own_process(resources)(leave_only, memory)
        for round_, case in enumerate(itertools.islice(cases, setting.rounds or ROUNDS)):
            say(f"{left / 1e9:.1f} GB, round {round_ + 1}")
            drive_rates.append(probes.drive_speed(list(setting.home.glob("wide/experts-*")), 2).bytes_per_second)
            for who in (*ours, "peer")[:: -1 if round_ % 2 else 1]:
                turns[who].append(_turn(who, setting, memory, *case))
            for who in ours:
                require_agreement(turns[who][-1].timing.last_logits, turns["peer"][-1].timing.last_logits)
    return turns, drive_rates


def _stretches(setting: Setting, length: int) -> Iterator[list[int]]:
    """Never one twice."""
    prose = setting.prose()
    return (prose[start : start + length] for start in range(0, len(prose) - length, length))


def _speeds(turns: list[_Turn]) -> np.ndarray:
    return np.array([turn.timing.tokens_per_second for turn in turns])


def _report(title: str, ours: list[_Turn], peer: list[_Turn], drive_rates: list[float]) -> bool:
    read, peer_read = (np.array([turn.timing.bytes_read for turn in turns]) / TIMED_TOKENS for turns in (ours, peer))
    ratios, busy = _speeds(ours) / _speeds(peer), read * _speeds(ours) / drive_rates
    excess = read * TIMED_TOKENS / [turn.replayed_bytes for turn in ours]
    is_ahead, is_at_limit = median(ratios) >= TARGET, median(busy) >= BUSY_TARGET and median(excess) <= EXCESS_TARGET
    print(
        f"{title}: decode {median(_speeds(ours)):.2f} tokens/s, llama.cpp {median(_speeds(peer)):.2f}: "
        f"ratio {spread(ratios)}, target {TARGET} {verdict(is_ahead)}\n"
        f"    {median(read) / 1e9:.2f} GB read a token (llama.cpp {median(peer_read) / 1e9:.2f}): "
        f"{spread(excess)} of the replayed policy's, at {spread(busy)} of the drive's {median(drive_rates) / 1e9:.1f} "
        f"GB/s; or else {EXCESS_TARGET} and {BUSY_TARGET} {verdict(is_at_limit)}",
        flush=True,
    )
    return is_ahead or is_at_limit


def run(setting: Setting) -> bool:
    _prepare(setting)
    singly = ([[token] for token in each] for each in _stretches(setting, WARM_UP_TOKENS + TIMED_TOKENS))
    cases, results = ((each[WARM_UP_TOKENS:], each[:WARM_UP_TOKENS]) for each in singly), []
    for memory in MEMORIES:
        turns, drive_rates = _contest(setting, memory, OURS, cases)
        results += [_report(f"{memory / 1e9:.0f} GB, {who}", turns[who], turns["peer"], drive_rates) for who in OURS]
    return all(results)


def run_prefill(setting: Setting) -> bool:
    _prepare(setting)
    turns, _ = _contest(setting, MEMORIES[0], OURS[:1], (([each], []) for each in _stretches(setting, PREFILL_TOKENS)))
    ours, peer, size = turns[OURS[0]], turns["peer"], sum(x.stat().st_size for x in setting.home.glob("wide/*"))
    ratios, passes = _speeds(ours) / _speeds(peer), [turn.all_bytes / size for turn in ours]
    is_met = median(ratios) >= PREFILL_TARGET and max(passes) <= 1
    print(
        f"prefill of {PREFILL_TOKENS} with {MEMORIES[0] / 1e9:.0f} GB: {median(_speeds(ours)):.1f} tokens/s, llama.cpp "
        f"{median(_speeds(peer)):.1f}: {spread(ratios)}, reading {spread(passes)} of the model; targets "
        f"{PREFILL_TARGET} and 1 {verdict(is_met)}"
    )
    return is_met
