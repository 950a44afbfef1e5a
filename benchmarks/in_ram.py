"""With everything in memory: decode and prefill beside llama.cpp, and how soon a command answers."""

from statistics import median

from benchmarks.latency import command, seconds_to_first_byte
from benchmarks.matches import DECODE, PREFILL, ROUNDS, Match, play
from benchmarks.setting import Setting, verdict

MATCHES = [Match(DECODE, "int4", "Q4_0", 1.1), Match(PREFILL, "int4", "Q4_0", 1.2)]
GGUF_MATCHES = [
    Match(DECODE, "Q4_K_M", "Q4_K_M", 1.1),
    Match(PREFILL, "Q4_K_M", "Q4_K_M", 1.1),
    Match(DECODE, "int4-experts", "Q4_K_M", 1.0),
]
FIRST_TOKEN_TARGET, STATUS_TARGET = 1.5, 0.4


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
    return all([play(setting, MATCHES), time_commands(setting.threads, setting.rounds or ROUNDS)])


def run_gguf(setting: Setting) -> bool:
    return play(setting, GGUF_MATCHES)
