"""What each quantisation of Granite costs in accuracy, and what it saves in size."""

from contextlib import ExitStack

import colibri_client
from benchmarks import contenders, low_bit
from benchmarks.setting import IMATRIX, Setting, own_process, verdict
from colibrid.common.sizes import MIB

WINDOWS = 24
PRESETS = (
    "int8",
    *(preset + ending for preset in ("int4-experts", "int4", "int3-experts") for ending in ("", IMATRIX)),
)
QUANTS = (*PRESETS, "Q8_0", "Q4_K_M", "Q4_K_M" + IMATRIX, "Q4_0")
INT4_KL, INT3_SHARE_OF_BYTES = 0.035, 0.85


def _measure(setting: Setting, quants: tuple[str, ...], count: int) -> tuple[dict[str, int], dict[str, float]]:
    """Print a row for each, from `count` windows. Return their sizes and their KL divergences."""
    models = [setting.model(quant) for quant in quants]
    original = str(setting.checkpoint)
    with ExitStack() as resources:
        call = own_process(resources)
        windows = call(contenders.windows_in, setting.text(), original, setting.threads, count)
        found = call(contenders.evaluate_ours, models, original, setting.threads, windows)
    with colibri_client.connect() as daemon:
        by_name = {model["name"]: model["size_bytes"] for model in daemon.status()["models"]}
    sizes = {quant: by_name[model] for quant, model in zip(quants, models, strict=True)}
    print(f"{found[0].scored_tokens} tokens; unconverted, {found[0].against.perplexity:.2f} perplexity")
    divergences = {}
    for quant, each in zip(quants, found, strict=True):
        divergences[quant] = each.against.kl_divergence
        print(
            f"{quant:21} {sizes[quant] / MIB:5.0f} MiB, perplexity {each.perplexity:.2f}, "
            f"KL {each.against.kl_divergence:.4f}, top-1 {each.against.top_1_agreement:.1%}",
            flush=True,
        )
    return sizes, divergences


def run(setting: Setting) -> bool:
    sizes, divergences = _measure(setting, QUANTS, WINDOWS)
    _measure(setting, low_bit.QUANTS, low_bit.WINDOWS)
    int3 = "int3-experts" + IMATRIX
    targets = {
        "int4-experts has a lower KL than Q4_K_M": divergences["int4-experts"] < divergences["Q4_K_M"],
        f"with an importance matrix, it has at most {INT4_KL}": divergences["int4-experts" + IMATRIX] <= INT4_KL,
        "with one, int3-experts has at most Q4_K_M's KL": divergences[int3] <= divergences["Q4_K_M"],
        f"and at most {INT3_SHARE_OF_BYTES:.0%} of its bytes": sizes[int3] <= INT3_SHARE_OF_BYTES * sizes["Q4_K_M"],
    }
    for target, is_met in targets.items():
        print(f"{target}: {verdict(is_met)}")
    return all(targets.values())
