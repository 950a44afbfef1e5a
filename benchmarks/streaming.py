"""A model larger than memory: widened Granite, 16 GB, with 9 GB and with 5 GB for everything."""

import mmap
import os
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import click
import numpy as np

from benchmarks import contenders, widening
from benchmarks.setting import Setting, colibrid, own_process, require_agreement, spread, verdict
from colibrid import probes
from colibrid.formats.converted import LABEL_FILE
from colibrid.machine import available_memory
from colibrid.terminal import say

MEMORIES = (9_000_000_000, 5_000_000_000)
BESIDE_THE_BUDGET_BYTES = 300_000_000  # for the daemon's and the client's own memory
OURS = ("wide-int4", "wide-q4_0")  # the second is the very file that llama.cpp gets
WARM_UP_TOKENS, TIMED_TOKENS = 12, 24
TARGET, ROUNDS = 3.0, 3
# Repacking would copy every weight into memory. The other settings don't show beside the reads.
PEER_SETTINGS = contenders.PeerSettings(flash_attention=True, repack=False, micro_batch=512)


def leave_only(nbytes: int) -> int:
    """Take the rest of the memory for this process's life, so that the page cache is limited too."""
    Path("/proc/self/oom_score_adj").write_text("1000")  # if anything must be killed, let it be this
    if (rest := available_memory()[0] - nbytes) > 0:
        _held.append(mmap.mmap(-1, rest, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    return available_memory()[0]


_held: list[mmap.mmap] = []


def _turn(who: str, setting: Setting, memory: int, gguf: Path, tokens: list[int]) -> contenders.Timing:
    """Each starts cold, in new processes, and gives all its memory back."""
    warm_up, timed = [[token] for token in tokens[:WARM_UP_TOKENS]], [[token] for token in tokens[WARM_UP_TOKENS:]]
    with ExitStack() as resources:
        if who == "peer":
            return own_process(resources)(contenders.time_peer, gguf, setting.threads, PEER_SETTINGS, timed, warm_up)
        with gguf.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        colibrid("serve", "--detach", "--no-preload", f"--ram={memory - BESIDE_THE_BUDGET_BYTES}")
        resources.callback(colibrid, "stop")
        return own_process(resources)(contenders.time_ours, who, setting.threads, timed, warm_up)


def run(setting: Setting) -> bool:
    if len(Path("/proc/swaps").read_text().splitlines()) > 1:
        raise click.ClickException("the streaming suite needs swap to be off, or the memory that it holds would leave")
    wide, gguf, prose, results = setting.home / "wide", setting.home / "wide-q4_0.gguf", setting.prose(), []
    say("Widening Granite for both engines: 33 GB of disk")
    if not (wide / LABEL_FILE).exists():
        widening.widen_ours(setting.granite, wide)
    if not gguf.exists():
        widening.widen_gguf(setting.path("Q4_0"), gguf)
    for name, path in zip(OURS, (wide, gguf), strict=True):
        colibrid("add", path, f"--name={name}")
    colibrid("stop")
    length = WARM_UP_TOKENS + TIMED_TOKENS
    stretches = (prose[start : start + length] for start in range(0, len(prose) - length, length))  # never one twice
    for memory in MEMORIES:
        turns, drive_rates = defaultdict(list), []
        with ExitStack() as resources:
            left = own_process(resources)(leave_only, memory)
            for round_, tokens in zip(range(setting.rounds or ROUNDS), stretches, strict=False):
                say(f"{left / 1e9:.1f} GB, round {round_ + 1}")
                drive_rates.append(probes.drive_speed(list(wide.glob("experts-*")), 2).bytes_per_second)
                for who in (*OURS, "peer")[:: -1 if round_ % 2 else 1]:
                    turns[who].append(_turn(who, setting, memory, gguf, tokens))
                for who in OURS:
                    require_agreement(turns[who][-1].last_logits, turns["peer"][-1].last_logits)
        results += [_report(f"{memory / 1e9:.0f} GB, {who}", turns[who], turns["peer"], drive_rates) for who in OURS]
    return all(results)


def _report(
    title: str, our_turns: list[contenders.Timing], peer_turns: list[contenders.Timing], drive_rates: list[float]
) -> bool:
    ours, peer = (np.array([turn.tokens_per_second for turn in turns]) for turns in (our_turns, peer_turns))
    read, peer_read = (
        np.array([turn.bytes_read for turn in turns]) / TIMED_TOKENS for turns in (our_turns, peer_turns)
    )
    print(
        f"{title}: decode {median(ours):.2f} tokens/s, llama.cpp {median(peer):.2f}: "
        f"ratio {spread(ours / peer)}, target {TARGET} {verdict(median(ours / peer) >= TARGET)}\n"
        f"      {median(read) / 1e9:.2f} GB read a token (llama.cpp {median(peer_read) / 1e9:.2f}), "
        f"{median(read * ours / drive_rates):.0%} of the drive's {median(drive_rates) / 1e9:.1f} GB/s",
        flush=True,
    )
    return median(ours / peer) >= TARGET
