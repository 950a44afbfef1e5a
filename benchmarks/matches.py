"""Timing us and llama.cpp in turns, with everything in memory."""

import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks import commands, contenders
from benchmarks.commands import Answer, Prompt
from benchmarks.contenders import PeerSettings
from benchmarks.setting import SETTLE_SECONDS, Setting, own_process, require_agreement, spread, verdict
from colibrid.common.terminal import say
from colibrid.formats.blocks import Blocks
from colibrid.formats.folders import read_manifest
from colibrid.planning.forecast import shape_of_files

ROUNDS, CHUNK_TOKENS = 9, 512
PEER_SETTINGS = [PeerSettings(*each) for each in itertools.product((False, True), (False, True), (256, 512))]


class Case(NamedTuple):
    name: str
    prompt_tokens: int
    decoded_tokens: int  # with none, the prompt is timed

    def rate(self, answer: Answer) -> float:
        return answer.decode_rate if self.decoded_tokens else answer.prefill_rate


DECODE, PREFILL = Case("decode of 128", 32, 128), Case("prefill of 512", 512, 0)
DEEP_DECODE, LONG_PREFILL = Case("decode at a depth of 4,096", 4096, 64), Case("prefill of 4,096", 4096, 0)


class Match(NamedTuple):
    case: Case
    ours: str  # a quantisation
    theirs: tuple[str, ...]  # llama.cpp gets the fastest of these
    target: float
    bandwidth_target: float | None = None  # a share of the memory's rate, which would do instead
    tuned_on: str | None = None  # a like quantisation, whose best settings llama.cpp gets without a search
    is_ruined: bool = False  # so that the least rounding changes later logits, and only the first token's can agree


def bytes_per_token(path: Path) -> int:
    """The weights that a token reads, as `plan` counts them: a layer that loops counts for each visit."""
    shape = shape_of_files(Blocks(read_manifest(path)))
    return shape.dense_bytes_per_token + shape.experts_per_token * int(shape.cache.slot_bytes.mean())


@functools.cache
def _prompt(setting: Setting, case: Case, quant: str) -> Prompt:
    """All of Granite's files have the same tokenizer."""
    model = setting.model(quant) if quant.endswith(".gguf") else "granite"
    return commands.prompt_of(model, setting.prose_text(), case.prompt_tokens)


def _fastest(setting: Setting, case: Case, choices: list[tuple[str, PeerSettings]]) -> tuple[str, PeerSettings]:
    say(f"Finding llama.cpp's best settings for a {case.name}")
    rates = []
    with ExitStack() as resources:
        peer = own_process(resources)
        for quant, settings in choices:
            request = (_prompt(setting, case, quant), case.decoded_tokens, 0)
            rates.append(
                case.rate(peer(contenders.peers_answer, setting.path(quant), setting.threads, settings, *request))
            )
    return choices[np.argmax(rates)]


@functools.cache
def _best_of_peer(setting: Setting, case: Case, quants: tuple[str, ...]) -> tuple[str, PeerSettings]:
    """A long case takes its file and repacking from the short one, since they don't touch attention."""
    if case in (DECODE, PREFILL):
        rivals = [each for each in PEER_SETTINGS if case == PREFILL or each.micro_batch == CHUNK_TOKENS]
        return _fastest(setting, case, list(itertools.product(quants, rivals)) * 2)
    quant, short = _best_of_peer(setting, DECODE if case.decoded_tokens else PREFILL, quants)
    rivals = [each for each in PEER_SETTINGS if each.repack == short.repack]
    rivals = [each for each in rivals if not case.decoded_tokens or each.micro_batch == short.micro_batch]
    return _fastest(setting, case, [(quant, each) for each in rivals])


def _play(setting: Setting, match: Match) -> bool:
    case, quant, theirs, target, bandwidth_target, tuned_on, is_ruined = match
    peer_quant, best = _best_of_peer(setting, case, (tuned_on,) if tuned_on else theirs)
    if tuned_on:
        [peer_quant] = theirs
    threads = setting.threads
    model, path = setting.model(quant), setting.path(peer_quant)
    prompt = _prompt(setting, case, quant)
    figures = defaultdict(list)
    with ExitStack() as resources:
        engine, peer, memory = (own_process(resources) for _ in range(3))
        engine(contenders.wait_until_loaded, model, threads)
        start = [prompt.tokens[: 1 if is_ruined else CHUNK_TOKENS]]
        require_agreement(
            engine(contenders.time_ours, model, threads, start).last_logits,
            peer(contenders.time_peer, path, threads, best, start).last_logits,
        )
        turns: list[tuple[str, Callable[..., Answer]]] = [
            ("ours", functools.partial(commands.answer, model, threads)),
            ("peer", functools.partial(peer, contenders.peers_answer, path, threads, best)),
        ]
        for round_ in range(setting.rounds or ROUNDS):
            if case == DECODE:
                figures["memory"].append(memory(contenders.memory_bytes_per_second, threads))
                singly = [[token] for token in _prompt(setting, PREFILL, quant).tokens[: case.decoded_tokens]]
                figures["engine"].append(engine(contenders.time_ours, model, threads, singly).tokens_per_second)
            for who, turn in turns[:: -1 if round_ % 2 else 1]:
                time.sleep(SETTLE_SECONDS)
                figures[who].append(case.rate(turn(prompt, case.decoded_tokens, round_)))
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
        alone = np.divide(figures["ours"], figures["engine"])
        print(f"    {spread(alone)} of the rate of our engine alone, which doesn't sample", flush=True)
        is_met |= bool(bandwidth_target and share >= bandwidth_target)
    return is_met


def play(setting: Setting, matches: list[Match]) -> bool:
    return all([_play(setting, match) for match in matches])  # noqa: C419  (a miss must not skip the rest)
