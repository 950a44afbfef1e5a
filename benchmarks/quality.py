"""What each quantisation of Granite costs in accuracy, and gives in size and speed."""

import json
import subprocess
from collections import defaultdict
from contextlib import ExitStack
from pydoc_data.topics import topics
from statistics import median

import colibri_client
from benchmarks import contenders
from benchmarks.latency import command
from benchmarks.setting import Setting, own_process, verdict
from colibrid.common.sizes import MIB

ROUNDS, WINDOWS = 5, 24
QUANTS = ("int8", "int4-experts", "int4", "Q8_0", "Q4_K_M", "Q4_0")


def run(setting: Setting) -> bool:
    models, text = {quant: setting.model(quant) for quant in QUANTS}, setting.home / "text.txt"
    # A stretch of each topic, since some repeat others.
    text.write_text("\n".join(dict.fromkeys(topics[name][:2000] for name in sorted(topics))))
    flags = (
        str(text),
        f"--against={setting.checkpoint}",
        f"--windows={WINDOWS}",
        f"--threads={setting.threads}",
        "--json",
    )
    found = {
        quant: json.loads(subprocess.check_output(command("colibri-client", "eval", model, *flags)))
        for quant, model in models.items()
    }
    tokens, speeds = setting.prose(), defaultdict(list)
    with ExitStack() as resources:
        ours = own_process(resources)
        for _ in range((setting.rounds or ROUNDS) + 1):
            for quant, model in models.items():
                for case, batches in (("decode", [[token] for token in tokens[:128]]), ("prefill", [tokens[:512]])):
                    speeds[quant, case].append(
                        ours(contenders.time_ours, model, setting.threads, batches).tokens_per_second
                    )
    with colibri_client.connect() as daemon:
        sizes = {model["name"]: model["size_bytes"] for model in daemon.status()["models"]}
    print(
        f"{found['int8']['scored_tokens']} tokens; unconverted, {found['int8']['against']['perplexity']:.2f} perplexity"
    )
    for quant, each in found.items():
        decode, prefill = (median(speeds[quant, case][1:]) for case in ("decode", "prefill"))
        print(
            f"{quant:13} {sizes[models[quant]] / MIB:5.0f} MiB, perplexity {each['perplexity']:.2f}, "
            f"KL {each['against']['kl_divergence']:.4f}, top-1 {each['against']['top_1_agreement']:.1%}, "
            f"decode {decode:.0f} and prefill {prefill:.0f} tokens/s"
        )
    is_met = found["int4-experts"]["against"]["kl_divergence"] < found["Q4_K_M"]["against"]["kl_divergence"]
    print(f"int4-experts has a lower KL than Q4_K_M: {verdict(is_met)}")
    return is_met
