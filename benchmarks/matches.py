"""Timing us and llama.cpp in turns, with everything in memory."""

import itertools
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks import contenders
from benchmarks.setting import Setting, own_process, require_agreement, spread, verdict
from colibrid.formats.folders import read_manifest
from colibrid.terminal import say

ROUNDS = 9
PEER_SETTINGS = [contenders.PeerSettings(*each) for each in itertools.product((False, True), (False, True), (256, 512))]


class Case(NamedTuple):
    name: str
    tokens: int
    is_decode: bool


DECODE, PREFILL = Case("decode of 128", 128, True), Case("prefill of 512", 512, False)


class Match(NamedTuple):
    case: Case
    ours: str  # a quantisation
    theirs: str
    target: float


def bytes_per_token(path: Path) -> int:
    """Every dense tensor, since Granite's head is its embedding table, and the chosen share of the experts."""
    manifest = read_manifest(path)
    experts = sum(tensor.nbytes for expert in manifest.experts for tensor in expert.matrices.values())
    dense = sum(tensor.nbytes for tensor in manifest.dense.values())
    return dense + experts * manifest.top_k * len(manifest.layers) // len(manifest.experts)


def _play(setting: Setting, match: Match) -> bool:
    (case, quant, peer_quant, target), threads, figures = match, setting.threads, defaultdict(list)
    tokens, model, gguf = setting.prose()[: case.tokens], setting.model(quant), setting.path(peer_quant)
    batches = [[token] for token in tokens] if case.is_decode else [tokens]
    with ExitStack() as resources:
        ours, peer, memory = (own_process(resources) for _ in range(3))
        say(f"Finding llama.cpp's best settings for a {case.name} on {peer_quant}")
        tries = [(each, peer(contenders.time_peer, gguf, threads, each, batches)) for each in PEER_SETTINGS * 2]
        best, theirs = max(tries, key=lambda pair: pair[1].tokens_per_second)
        require_agreement(ours(contenders.time_ours, model, threads, batches).last_logits, theirs.last_logits)
        turns = [
            ("ours", ours, (contenders.time_ours, model, threads, batches)),
            ("peer", peer, (contenders.time_peer, gguf, threads, best, batches)),
        ]
        for round_ in range(setting.rounds or ROUNDS):
            if case.is_decode:
                figures["memory"].append(memory(contenders.memory_bytes_per_second, threads))
            for who, call, arguments in turns[:: -1 if round_ % 2 else 1]:
                figures[who].append(call(*arguments).tokens_per_second)
    ratios = np.divide(figures["ours"], figures["peer"])
    print(
        f"{case.name}, {quant} against {peer_quant}: {median(figures['ours']):.1f} tokens/s, llama.cpp "
        f"{median(figures['peer']):.1f}: {spread(ratios)}, target {target} {verdict(median(ratios) >= target)}\n"
        f"    llama.cpp's best: {best}",
        flush=True,
    )
    if case.is_decode:
        streamed = np.multiply(figures["ours"], bytes_per_token(setting.path(quant)))
        print(
            f"    weights stream at {median(streamed) / 1e9:.1f} GB/s, {median(streamed / figures['memory']):.0%} of "
            f"the memory's {median(figures['memory']) / 1e9:.1f}"
        )
    return median(ratios) >= target


def play(setting: Setting, matches: list[Match]) -> bool:
    return all([_play(setting, match) for match in matches])  # noqa: C419  (a miss must not skip the rest)
