"""With everything in memory: decode and prefill beside llama.cpp, and how soon a command answers."""

import itertools
import json
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import contenders
from benchmarks.latency import command, seconds_to_first_byte
from benchmarks.setting import Setting, own_process, require_agreement, verdict
from colibrid.formats.converted import read_converted
from colibrid.terminal import say

ROUNDS = 9
PREFILL_TOKENS, DECODE_TOKENS = 512, 128
RATIO_TARGETS = {"decode": 1.1, "prefill": 1.2}
FIRST_TOKEN_TARGET, STATUS_TARGET = 1.5, 0.4
PEER_SETTINGS = [contenders.PeerSettings(*each) for each in itertools.product((False, True), (False, True), (256, 512))]


def bytes_per_token(folder: Path) -> int:
    """Every dense tensor, since Granite's head is its embedding table, and the chosen share of the experts."""
    manifest, config = read_converted(folder), json.loads((folder / "config.json").read_text())
    experts = sum(tensor.nbytes for expert in manifest.experts for tensor in expert.matrices.values())
    dense = sum(tensor.nbytes for tensor in manifest.dense.values())
    return dense + experts * config["num_experts_per_tok"] // config["num_local_experts"]


def compare(setting: Setting, rounds: int) -> bool:
    threads, tokens = setting.threads, setting.prose()
    cases = {"decode": [[token] for token in tokens[:DECODE_TOKENS]], "prefill": [tokens[:PREFILL_TOKENS]]}
    gguf, figures = setting.gguf(), defaultdict(list)
    with ExitStack() as resources:
        ours, peer, memory = (own_process(resources) for _ in range(3))
        best = {}
        for case, batches in cases.items():
            say(f"Finding llama.cpp's best settings for {case}")
            tries = [(each, peer(contenders.time_peer, gguf, threads, each, batches)) for each in PEER_SETTINGS * 2]
            best[case], theirs = max(tries, key=lambda pair: pair[1].tokens_per_second)
            warm_up = ours(contenders.time_ours, "granite", threads, batches)
            require_agreement(warm_up.last_logits, theirs.last_logits)
        for round_ in range(rounds):
            say(f"Round {round_ + 1} of {rounds}")
            figures["memory"].append(memory(contenders.memory_bytes_per_second, threads))
            for case, batches in cases.items():
                turns = [
                    ("ours", ours, (contenders.time_ours, "granite", threads, batches)),
                    ("peer", peer, (contenders.time_peer, gguf, threads, best[case], batches)),
                ]
                for who, call, arguments in turns[:: -1 if round_ % 2 else 1]:
                    figures[case, who].append(call(*arguments).tokens_per_second)

    results = []
    for case, target in RATIO_TARGETS.items():
        ratios = np.divide(figures[case, "ours"], figures[case, "peer"])
        results.append(median(ratios) >= target)
        print(
            f"{case:8} {median(figures[case, 'ours']):6.1f} tokens/s, llama.cpp {median(figures[case, 'peer']):6.1f}: "
            f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), target {target}x {verdict(results[-1])}\n"
            f"         llama.cpp's best: {best[case]}"
        )
    streamed = np.multiply(figures["decode", "ours"], bytes_per_token(setting.granite))
    print(
        f"memory   {median(figures['memory']) / 1e9:.1f} GB/s; decode streams weights at {median(streamed) / 1e9:.1f} "
        f"GB/s, {median(streamed / figures['memory']):.0%} of it"
    )
    return all(results)


def time_commands(threads: int, rounds: int) -> bool:
    run = command("colibri-client", "run", "granite", "Why is the sky blue?", "--max-tokens=8", f"--threads={threads}")
    results = []
    for name, arguments, target in (
        ("run, to its first token", run, FIRST_TOKEN_TARGET),
        ("status", command("colibrid", "status"), STATUS_TARGET),
    ):
        seconds = [seconds_to_first_byte(arguments) for _ in range(rounds + 1)][1:]
        results.append(median(seconds) <= target)
        print(
            f"{name}: {median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), "
            f"target {target} s {verdict(results[-1])}"
        )
    return all(results)


def run(setting: Setting) -> bool:
    rounds = setting.rounds or ROUNDS
    return all([compare(setting, rounds), time_commands(setting.threads, rounds)])
