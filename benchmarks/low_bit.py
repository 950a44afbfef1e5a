"""The smallest GGUF types and NVFP4: perplexity, decode and prefill beside llama.cpp, on the very same files."""

from contextlib import ExitStack

from benchmarks import contenders, peer_weights
from benchmarks.matches import DECODE, PREFILL, Match, play
from benchmarks.setting import IMATRIX, Setting, colibrid, own_process, verdict

# llama.cpp's presets, each mostly of the type that it is named after. IQ2_M is the one that is mostly IQ2_S.
PRESETS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_M", "IQ3_XXS", "IQ3_S", "Q2_0", "NVFP4")
QUANTS = tuple(preset + IMATRIX for preset in PRESETS)
TUNED_ON = "IQ2_XS" + IMATRIX
RUINOUS = ("IQ1", "Q2_0")  # to a model as small as Granite
WINDOWS = 8
SPEED_TARGET, PERPLEXITY_TOLERANCE = 1.2, 0.01


def _has_same_perplexity(setting: Setting, quant: str) -> bool:
    model = setting.model(quant)
    with ExitStack() as resources:
        call = own_process(resources)
        windows = call(contenders.windows_in, setting.text(), model, setting.threads, WINDOWS)
        [ours] = call(contenders.evaluate_ours, [model], None, setting.threads, windows)
        theirs = call(contenders.peer_perplexity, setting.path(quant), setting.threads, windows)
        is_met = abs(ours.perplexity / theirs - 1) <= PERPLEXITY_TOLERANCE
        print(
            f"perplexity of {quant}: {ours.perplexity:.3f}, llama.cpp {theirs:.3f}: "
            f"{ours.perplexity / theirs - 1:+.2%}, target {PERPLEXITY_TOLERANCE:.0%} {verdict(is_met)}",
            flush=True,
        )
        if not is_met:  # Each engine rounds activations in its own way. This shows whose rounding made the difference.
            decoded = setting.home / "decoded.gguf"
            resources.callback(decoded.unlink, missing_ok=True)
            call(peer_weights.write_decoded, setting.path(quant), decoded)
            exact = call(contenders.peer_perplexity, decoded, setting.threads, windows)
            print(
                f"    llama.cpp on the same weights as F16: {exact:.3f}. "
                f"We are {ours.perplexity / exact - 1:+.2%} from that, and llama.cpp {theirs / exact - 1:+.2%}",
                flush=True,
            )
    return is_met


def run(setting: Setting) -> bool:
    results = []
    for quant in QUANTS:
        results.append(_has_same_perplexity(setting, quant))
        match = Match(DECODE, quant, (quant,), SPEED_TARGET, tuned_on=TUNED_ON, is_ruined=quant.startswith(RUINOUS))
        matches = [match, match._replace(case=PREFILL)]
        results.append(play(setting, matches))
        colibrid("stop")
    return all(results)
