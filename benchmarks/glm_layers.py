"""Two real-size layers of GLM-5.2 with random weights, all in memory: how near decoding comes to the memory's speed."""

import shutil
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import click
import numpy as np

from benchmarks import contenders, glm
from benchmarks.commands import daemon_bytes_read
from benchmarks.latency import command
from benchmarks.matches import bytes_per_token
from benchmarks.setting import Setting, colibrid, own_process, spread, verdict
from colibrid.common.terminal import say

ROUNDS, DECODE_TOKENS, PREFILL_TOKENS, DEEP_TOKENS, TARGET = 9, 64, 512, 2048, 0.7
RAM = "12G"
# A small vocabulary keeps the head at about its share of a real token.
CONFIG = glm.CONFIG | {"num_hidden_layers": 2, "num_nextn_predict_layers": 0, "first_k_dense_replace": 0}
CONFIG |= {"vocab_size": 4096, "index_topk": 4096}


def measure(setting: Setting, title: str, folder: Path) -> bool:
    colibrid("stop")
    colibrid("serve", "--detach", "--no-preload", f"--ram={RAM}")
    token_bytes = bytes_per_token(folder)
    tokens = np.random.default_rng(0).integers(CONFIG["vocab_size"], size=DEEP_TOKENS).tolist()
    singly = [[token] for token in tokens[:DECODE_TOKENS]]
    chunks = [tokens[start : start + PREFILL_TOKENS] for start in range(0, DEEP_TOKENS, PREFILL_TOKENS)]
    figures = defaultdict(list)
    with ExitStack() as resources:
        ours, memory = own_process(resources), own_process(resources)
        for arguments in ((singly, chunks), (singly,)):  # these read the experts that the timed runs use
            ours(contenders.time_ours, "layers", setting.threads, *arguments)
        deep = ours(contenders.time_ours, "layers", setting.threads, singly, chunks)
        prefill = ours(contenders.time_ours, "layers", setting.threads, chunks[:1])
        read_before = daemon_bytes_read()
        for _ in range(setting.rounds or ROUNDS):
            figures["memory"].append(memory(contenders.memory_bytes_per_second, setting.threads))
            timing = ours(contenders.time_ours, "layers", setting.threads, singly)
            figures["streamed"].append(timing.tokens_per_second * token_bytes)
            if not np.isfinite(timing.last_logits).all():
                raise click.ClickException("the layers computed no numbers")
        if daemon_bytes_read() > read_before:
            raise click.ClickException("the layers were not all in memory")
    shares = np.divide(figures["streamed"], figures["memory"])
    print(
        f"{title}: {token_bytes / 1e6:.0f} MB a token at {median(figures['streamed']) / 1e9:.1f} GB/s, of "
        f"{median(figures['memory']) / 1e9:.1f}: {spread(shares)}, "
        f"target {TARGET} {verdict(median(shares) >= TARGET)}\n"
        f"  once each: {deep.tokens_per_second * token_bytes / 1e9:.1f} GB/s after {DEEP_TOKENS} tokens; "
        f"prefill {1e3 / prefill.tokens_per_second / CONFIG['num_hidden_layers']:.1f} ms a token in each layer"
    )
    return median(shares) >= TARGET


def run(setting: Setting) -> bool:
    folder = setting.home / "glm-layers"
    tokenizer = setting.checkpoint / "tokenizer.json"

    def clear() -> None:
        colibrid("stop")
        subprocess.run(command("colibrid", "rm", "layers"), capture_output=True, check=False)
        shutil.rmtree(folder, ignore_errors=True)

    try:
        say("Writing the layers as a container")
        glm.write(folder, CONFIG, glm.as_container, tokenizer)
        colibrid("add", folder, "--name=layers")
        is_met = measure(setting, "colibri's g64", folder)
        clear()
        say("Writing the layers in FP8, and converting them")
        glm.write(folder, CONFIG, glm.as_fp8, tokenizer)
        started = time.perf_counter()
        source_bytes = sum(path.stat().st_size for path in folder.iterdir())
        colibrid("pull", folder, "--name=layers", "--quant=int4")
        print(f"pull converts FP8 at {source_bytes / (time.perf_counter() - started) / 1e6:.0f} MB/s")
        shutil.rmtree(folder)
        return measure(setting, "our int4", setting.home / "models/layers") and is_met
    finally:
        clear()
