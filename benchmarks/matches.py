"""Timing us and llama.cpp in turns, with everything in memory."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from benchmarks import contenders
from benchmarks.contenders import PeerSettings
from benchmarks.setting import Setting, own_process, require_agreement, spread, verdict
from colibrid.common.terminal import say
from colibrid.formats.folders import read_manifest

ROUNDS, CHUNK_TOKENS = 9, 512
PEER_SETTINGS = [PeerSettings(*each) for each in itertools.product((False, True), (False, True), (256, 512))]


class Case(NamedTuple):
    name: str
    tokens: int
    is_decode: bool
    depth: int = 0  # tokens that are there before the timed ones

    def batches(self, prose: list[int]) -> tuple[list[list[int]], list[list[int]]]:
        """The timed ones, and those before them."""
        size, end = 1 if self.is_decode else CHUNK_TOKENS, self.depth + self.tokens
        assert len(prose) >= end
        before = [prose[start : start + CHUNK_TOKENS] for start in range(0, self.depth, CHUNK_TOKENS)]
        return [prose[start : start + size] for start in range(self.depth, end, size)], before


DECODE, PREFILL = Case("decode of 128", 128, True), Case("prefill of 512", 512, False)
DEEP_DECODE, LONG_PREFILL = Case("decode at a depth of 4,096", 64, True, 4096), Case("prefill of 4,096", 4096, False)


class Match(NamedTuple):
    case: Case
    ours: str  # a quantisation
    theirs: tuple[str, ...]  # llama.cpp gets the fastest of these
    target: float
    bandwidth_target: float | None = None  # a share of the memory's rate, which would do instead
    tuned_on: str | None = None  # a like quantisation, whose best settings llama.cpp gets without a search
    is_ruined: bool = False  # so that the least rounding changes later logits, and only the first token's can agree


def bytes_per_token(path: Path) -> int:
    """The dense tensors, without embeddings that are not the head too, and the chosen share of the experts."""
    manifest = read_manifest(path)
    experts = sum(tensor.nbytes for expert in manifest.experts for tensor in expert.matrices.values())
    dense = sum(tensor.nbytes for tensor in manifest.dense.values())
    if "lm_head.weight" in manifest.dense:
        dense -= manifest.dense["model.embed_tokens.weight"].nbytes
    return dense + experts * manifest.top_k * len(manifest.layers) // len(manifest.experts)


def _fastest(setting: Setting, case: Case, choices: list[tuple[str, PeerSettings]]) -> tuple[str, PeerSettings]:
    say(f"Finding llama.cpp's best settings for a {case.name}")
    batches = case.batches(setting.prose())
    with ExitStack() as resources:
        peer = own_process(resources)
        timings = [peer(contenders.time_peer, setting.path(x), setting.threads, y, *batches) for x, y in choices]
    return choices[np.argmax([timing.tokens_per_second for timing in timings])]


@functools.cache
def _best_of_peer(setting: Setting, case: Case, quants: tuple[str, ...]) -> tuple[str, PeerSettings]:
    """A long case takes its file and repacking from the short one, since they don't touch attention."""
    if case in (DECODE, PREFILL):
        return _fastest(setting, case, list(itertools.product(quants, PEER_SETTINGS)) * 2)
    quant, short = _best_of_peer(setting, DECODE if case.is_decode else PREFILL, quants)
    rivals = [each for each in PEER_SETTINGS if each.repack == short.repack]
    rivals = [each for each in rivals if not case.is_decode or each.micro_batch == short.micro_batch]
    return _fastest(setting, case, [(quant, each) for each in rivals])


def _play(setting: Setting, match: Match) -> bool:
    case, quant, theirs, target, bandwidth_target, tuned_on, is_ruined = match
    peer_quant, best = _best_of_peer(setting, case, (tuned_on,) if tuned_on else theirs)
    if tuned_on:
        [peer_quant] = theirs
    threads = setting.threads
    batches = case.batches(setting.prose())
    figures = defaultdict(list)
    with ExitStack() as resources:
        ours, peer, memory = (own_process(resources) for _ in range(3))
        turns: list[tuple[str, Callable[..., Any]]] = [
            ("ours", functools.partial(ours, contenders.time_ours, setting.model(quant), threads)),
            ("peer", functools.partial(peer, contenders.time_peer, setting.path(peer_quant), threads, best)),
        ]
        logits = [turn(*batches).last_logits for _, turn in turns]
        require_agreement(*([turn([setting.prose()[:1]]).last_logits for _, turn in turns] if is_ruined else logits))
        for round_ in range(setting.rounds or ROUNDS):
            if case == DECODE:
                figures["memory"].append(memory(contenders.memory_bytes_per_second, threads))
            for who, turn in turns[:: -1 if round_ % 2 else 1]:
                figures[who].append(turn(*batches).tokens_per_second)
    ratios = np.divide(figures["ours"], figures["peer"])
    is_met = median(ratios) >= target
    print(
        f"{case.name}, {quant} against {peer_quant}: {median(figures['ours']):.1f} tokens/s, llama.cpp "
        f"{median(figures['peer']):.1f}: {spread(ratios)}, target {target} {verdict(is_met)}\n"
        f"    llama.cpp's best: {best}",
        flush=True,
    )
    if case == DECODE:
        streamed = np.multiply(figures["ours"], bytes_per_token(setting.path(quant)))
        share = median(streamed / figures["memory"])
        instead = f", or else {bandwidth_target:.0%} {verdict(share >= bandwidth_target)}" if bandwidth_target else ""
        rates = f"{median(streamed) / 1e9:.1f} GB/s, {share:.0%} of the memory's {median(figures['memory']) / 1e9:.1f}"
        print(f"    weights stream at {rates}{instead}", flush=True)
        is_met |= bool(bandwidth_target and share >= bandwidth_target)
    return is_met


def play(setting: Setting, matches: list[Match]) -> bool:
    return all([_play(setting, match) for match in matches])  # noqa: C419  (a miss must not skip the rest)
