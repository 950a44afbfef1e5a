import itertools
import json
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import click
import huggingface_hub
import numpy as np
import tokenizers

from benchmarks import contenders, peer_weights
from benchmarks.latency import command, seconds_to_first_byte
from colibri_kernels.backends import choose_backend
from colibrid.formats.converted import read_converted
from colibrid.machine import default_threads
from colibrid.terminal import say

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PREFILL_TOKENS, DECODE_TOKENS = 512, 128
RATIO_TARGETS = {"decode": 1.1, "prefill": 1.2}
FIRST_TOKEN_TARGET, STATUS_TARGET = 1.5, 0.4
PEER_SETTINGS = [contenders.PeerSettings(*each) for each in itertools.product((False, True), (False, True), (256, 512))]
# Long enough for the last contender's threads to have gone to sleep.
SETTLE_SECONDS = 0.3


def own_process(resources: ExitStack) -> Callable[..., Any]:
    process = resources.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        time.sleep(SETTLE_SECONDS)
        return process.submit(function, *arguments).result()

    return call


def bytes_per_token(folder: Path) -> int:
    """Every dense tensor, since Granite's head is its embedding table, and the chosen share of the experts."""
    manifest, config = read_converted(folder), json.loads((folder / "config.json").read_text())
    experts = sum(tensor.nbytes for expert in manifest.experts for tensor in expert.matrices.values())
    dense = sum(tensor.nbytes for tensor in manifest.dense.values())
    return dense + experts * config["num_experts_per_tok"] // config["num_local_experts"]


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def compare(checkpoint: Path, home: Path, threads: int, rounds: int) -> bool:
    text = "\n".join(topics[name] for name in ("execmodel", "objects"))  # real prose, so that routing is real
    tokens = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(text).ids
    cases = {"decode": [[token] for token in tokens[:DECODE_TOKENS]], "prefill": [tokens[:PREFILL_TOKENS]]}
    gguf, figures = home / "granite-q4_0.gguf", defaultdict(list)
    with ExitStack() as resources:
        ours, peer, memory = (own_process(resources) for _ in range(3))
        if not gguf.exists():
            say("Quantising the same weights with llama.cpp")
            peer(peer_weights.write_q4_0, checkpoint, gguf)
        best = {}
        for case, batches in cases.items():
            say(f"Finding llama.cpp's best settings for {case}")
            tries = [(each, peer(contenders.time_peer, gguf, threads, each, batches)) for each in PEER_SETTINGS * 2]
            best[case], theirs = max(tries, key=lambda pair: pair[1].tokens_per_second)
            warm_up = ours(contenders.time_ours, "granite", threads, batches)
            # Two 4-bit roundings of one model agree closely. Wrong weights or wrong maths would not.
            if (agreement := np.corrcoef(warm_up.last_logits, theirs.last_logits)[0, 1]) < 0.9:
                raise click.ClickException(f"the engines' logits correlate only {agreement:.2f}")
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
    streamed = np.multiply(figures["decode", "ours"], bytes_per_token(home / "models/granite"))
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


@click.command()
@click.option("--rounds", type=click.IntRange(min=1), default=9, show_default=True)
@click.option("--threads", type=click.IntRange(min=1), default=default_threads)
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the converted models in this folder for next time.")
def main(rounds: int, threads: int, keep: Path | None) -> None:
    """Time Granite at int4 beside llama.cpp at Q4_0, with a daemon of its own. Exits 1 if a target is missed."""
    checkpoint = Path(huggingface_hub.snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))
    with ExitStack() as resources:
        home = (keep or Path(resources.enter_context(tempfile.TemporaryDirectory()))).absolute()
        for name in [name for name in os.environ if name.startswith("COLIBRI_") and name != "COLIBRI_SIMD"]:
            del os.environ[name]
        os.environ |= {"COLIBRI_HOME": str(home), "OPENBLAS_NUM_THREADS": "1"}
        resources.callback(subprocess.run, command("colibrid", "stop"), check=False)
        pull = command("colibrid", "pull", str(checkpoint), "--name=granite", "--quant=int4")
        subprocess.run(pull, check=True, stdout=subprocess.DEVNULL)
        print(f"Granite, {threads} threads, {choose_backend().name}; medians of {rounds} alternated rounds")
        results = [compare(checkpoint, home, threads, rounds), time_commands(threads, rounds)]
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
