"""Models larger than memory, beside llama.cpp on the same file: with GLM-5.2's large experts, and with small ones."""

import mmap
import os
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from threading import Event
from typing import NamedTuple

import click
import numpy as np

from benchmarks import commands, contenders, random_qwen, widening
from benchmarks.commands import Answer, Prompt
from benchmarks.setting import Setting, colibrid, own_process, require_agreement, spread, verdict
from colibrid.common.hashing import checksum
from colibrid.common.machine import available_memory
from colibrid.common.sizes import GIB, MIB
from colibrid.common.terminal import say
from colibrid.formats.folders import read_manifest
from colibrid.planning import probes

WIDE, QWEN3 = "wide-q4_0.gguf", "qwen3.gguf"
BESIDE_THE_BUDGET_BYTES = 300_000_000  # for the daemon's and the client's own memory
PROMPT_TOKENS, WARM_UP_TOKENS, TIMED_TOKENS, PREFILL_TOKENS, ROUNDS = 3, 12, 24, 512, 3
WIDE_TARGET, QWEN3_TARGET, PREFILL_TARGET, BUSY_TARGET, OWN_MS_TARGET = 4.5, 3, 2, 0.85, 0.1
# Repacking would copy every weight into memory. The other settings don't show beside the reads.
PEER_SETTINGS = contenders.PeerSettings(flash_attention=True, repack=False, micro_batch=512)

Request = tuple[Prompt, int, int]  # with the tokens to decode, and a seed


class _Contest(NamedTuple):
    """A value for each round."""

    ours: list[Answer]
    peer: list[Answer]
    daemon_seconds: list[float]
    idle_drive_rates: list[float]
    busy_drive_rates: list[float]


def leave_only(nbytes: int) -> int:
    """Take the rest of the memory for this process's life, so that the page cache is limited too."""
    Path("/proc/self/oom_score_adj").write_text("1000")  # if anything must be killed, let it be this
    if (rest := available_memory()[0] - nbytes) > 0:
        _held.append(mmap.mmap(-1, rest, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    return available_memory()[0]


_held: list[mmap.mmap] = []


def _drive_rates(path: Path, threads: int) -> tuple[float, float]:
    """With idle cores, and with busy ones. They differ where a virtual drive's reads take the same cores."""
    idle = probes.drive_speed([path], 2).bytes_per_second
    words = np.ones((threads, 32 * MIB), np.int64)
    is_done = Event()

    def compute(thread: int) -> None:
        os.nice(19)
        while not is_done.is_set():
            words[thread].max()

    with ThreadPoolExecutor(threads) as pool, ExitStack() as resources:
        resources.callback(is_done.set)
        pool.map(compute, range(threads))
        return idle, probes.drive_speed([path], 2).bytes_per_second


def _checksum_bytes_per_second() -> float:
    memory = np.ones(GIB, np.uint8).data
    started = time.thread_time()
    for start in range(0, GIB, MIB // 4):
        checksum(memory[start : start + MIB // 4])
    return GIB / (time.thread_time() - started)


def _drop_pages(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def our_turn(setting: Setting, file: str, budget: int, requests: list[Request]) -> tuple[Answer, float]:
    """The last answer, and the daemon's CPU time during it. A turn starts cold, and gives all its memory back."""
    with ExitStack() as resources:
        colibrid("serve", "--detach", "--no-preload", f"--ram={budget}")
        resources.callback(colibrid, "stop")
        for request in requests:
            before, read_before = commands.daemon_user_seconds(), commands.daemon_bytes_read()
            answer = commands.answer(Path(file).stem, setting.threads, *request)
            answer = answer._replace(bytes_read=commands.daemon_bytes_read() - read_before)
        return answer, commands.daemon_user_seconds() - before


def _peers_turn(setting: Setting, file: str, requests: list[Request]) -> Answer:
    with ExitStack() as resources:
        call = own_process(resources)
        arguments = (setting.path(file), setting.threads, PEER_SETTINGS)
        return [call(contenders.peers_answer, *arguments, *request) for request in requests][-1]


def _contest(setting: Setting, file: str, budget: int, lengths: list[tuple[int, int]]) -> _Contest:
    """`lengths` has the tokens of each prompt and each answer in a turn. Only the last is timed."""
    text = setting.prose_text()
    rounds = [
        [
            (commands.prompt_of(Path(file).stem, text[3000 * round_ + 100 * n :], prompt), decoded, 2 * round_ + n)
            for n, (prompt, decoded) in enumerate(lengths)
        ]
        for round_ in range(setting.rounds or ROUNDS)
    ]
    colibrid("stop")
    figures = defaultdict(list)
    with ExitStack() as resources:
        left = own_process(resources)(leave_only, budget + BESIDE_THE_BUDGET_BYTES)
        for round_, requests in enumerate(rounds):
            say(f"{left / 1e9:.1f} GB, round {round_ + 1}")
            figures["drive"].append(_drive_rates(setting.path(file), setting.threads))
            for who in ("ours", "peer")[:: -1 if round_ % 2 else 1]:
                _drop_pages(setting.path(file))
                if who == "ours":
                    figures[who].append(our_turn(setting, file, budget, requests))
                else:
                    figures[who].append(_peers_turn(setting, file, requests))
    ours, daemon_seconds = map(list, zip(*figures["ours"], strict=True))
    idle, busy = map(list, zip(*figures["drive"], strict=True))
    return _Contest(ours, figures["peer"], daemon_seconds, idle, busy)


def _prepare(setting: Setting, file: str) -> None:
    if len(Path("/proc/swaps").read_text().splitlines()) > 1:
        raise click.ClickException("this suite needs swap to be off, or the memory that it holds would leave")
    path = setting.path(file)
    if not path.exists():
        say(f"Writing {file}: up to 19 GB of disk")
        if file == WIDE:
            widening.widen_gguf(setting.path("Q4_0"), path)
        else:
            random_qwen.write(path, random_qwen.Sizes())
    model = setting.model(file)
    colibrid("verify", model)  # or each first read would also record its checksums
    batches = [setting.prose()[:2]]
    with ExitStack() as resources:
        call = own_process(resources)
        ours = call(contenders.time_ours, model, setting.threads, batches)
        peer = call(contenders.time_peer, path, setting.threads, PEER_SETTINGS, batches)
    require_agreement(ours.last_logits, peer.last_logits)


def _decode(setting: Setting, file: str, budget: int, target: float | None) -> bool:
    contest = _contest(setting, file, budget, [(PROMPT_TOKENS, WARM_UP_TOKENS), (PROMPT_TOKENS, TIMED_TOKENS)])
    ours, peer = (Answer(*np.transpose(answers)) for answers in (contest.ours, contest.peer))
    ratios = ours.decode_rate / peer.decode_rate
    read_rates = ours.bytes_read / ours.seconds
    shares = read_rates / contest.idle_drive_rates
    experts = read_manifest(setting.path(file)).experts
    expert_bytes = sum(tensor.nbytes for each in experts for tensor in each.matrices.values()) / len(experts)
    checksum_seconds = ours.bytes_read / _checksum_bytes_per_second()
    own_ms = 1000 * (contest.daemon_seconds - checksum_seconds) / (ours.bytes_read / expert_bytes)
    tokens = PROMPT_TOKENS + TIMED_TOKENS
    results = {"ratio": median(ratios) >= target} if target else {}
    if file == QWEN3:
        results |= {"drive": median(shares) >= BUSY_TARGET, "code": median(own_ms) < OWN_MS_TARGET}

    def judged(name: str, goal: float | None) -> str:
        return f", target {goal} {verdict(results[name])}" if name in results else ""

    print(
        f"{file} with a budget of {budget / 1e9:.1f} GB: decode {median(ours.decode_rate):.2f} tokens/s, llama.cpp "
        f"{median(peer.decode_rate):.2f}: {spread(ratios)}{judged('ratio', target)}\n"
        f"    {median(ours.bytes_read) / tokens / 1e9:.2f} GB read for a token "
        f"(llama.cpp {median(peer.bytes_read) / tokens / 1e9:.2f}), at {median(read_rates) / 1e9:.1f} GB/s\n"
        f"    {spread(shares)} of the drive's {median(contest.idle_drive_rates) / 1e9:.1f} GB/s"
        f"{judged('drive', BUSY_TARGET)}; {spread(read_rates / contest.busy_drive_rates)} of its "
        f"{median(contest.busy_drive_rates) / 1e9:.1f} GB/s beside busy cores\n"
        f"    the daemon's own code, checksums apart: {spread(own_ms)} ms for an expert of {expert_bytes / 1e6:.1f} MB"
        f"{judged('code', OWN_MS_TARGET)}",
        flush=True,
    )
    return all(results.values())


def _budget_within(memory: int) -> int:
    return memory * 10**9 - BESIDE_THE_BUDGET_BYTES


def run(setting: Setting) -> bool:
    _prepare(setting, WIDE)
    return all(
        [_decode(setting, WIDE, _budget_within(9), WIDE_TARGET), _decode(setting, WIDE, _budget_within(5), None)]
    )


def run_small_experts(setting: Setting) -> bool:
    _prepare(setting, QWEN3)
    return all([_decode(setting, QWEN3, 4 * GIB, QWEN3_TARGET), _decode(setting, QWEN3, 8 * GIB, QWEN3_TARGET)])


def run_prefill(setting: Setting) -> bool:
    _prepare(setting, WIDE)
    contest = _contest(setting, WIDE, _budget_within(9), [(PREFILL_TOKENS, 0)])
    ours, peer = (Answer(*np.transpose(answers)) for answers in (contest.ours, contest.peer))
    ratios = ours.prefill_rate / peer.prefill_rate
    passes = ours.bytes_read / setting.path(WIDE).stat().st_size
    is_met = median(ratios) >= PREFILL_TARGET and max(passes) <= 1
    print(
        f"prefill of {PREFILL_TOKENS} with 9 GB: {median(ours.prefill_rate):.1f} tokens/s, llama.cpp "
        f"{median(peer.prefill_rate):.1f}: {spread(ratios)}, reading {spread(passes)} of the model; targets "
        f"{PREFILL_TARGET} and 1 {verdict(is_met)}"
    )
    return is_met
