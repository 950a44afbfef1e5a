"""Large models at their full size, as sparse files: the cost of their bookkeeping, and their memory. No disk speed."""

import json
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import flash_next, glm
from benchmarks.latency import command
from benchmarks.releases import RELEASES
from benchmarks.setting import Setting, colibrid, verdict
from colibrid.common.terminal import say
from colibrid.ipc import protocol
from colibrid.ipc.connection import connect

RAM = "17G"
TOKENS = 8
INDEX_SECONDS = 20
REOPEN_SECONDS = 2
PLAN_ERROR = 0.05
MEMORY_BYTES = 20e9


def _is_filled(name: str) -> bool:
    return any(part in name for part in ("norm", ".gate.", "embed_tokens", "lm_head"))


def _timed(*arguments: object) -> float:
    started = time.perf_counter()
    colibrid(*arguments)
    return time.perf_counter() - started


def _time_opening(name: str) -> float:
    """The daemon opens the model from its index, as it does for a first client, but loads no weights."""
    started = time.perf_counter()
    with connect() as connection:
        connection.ask(protocol.Inspect(name), protocol.Details)
    return time.perf_counter() - started


def _ask(*arguments: str) -> dict:
    """`plan` also answers when it fails."""
    return json.loads(
        subprocess.run(command("colibrid", *arguments, "--json"), stdout=subprocess.PIPE, check=False).stdout
    )


def _memory(pid: int, *keys: str) -> int:
    words = Path(f"/proc/{pid}/status").read_text().split()
    return sum(1024 * int(words[words.index(f"{key}:") + 1]) for key in keys if f"{key}:" in words)


def _generate(threads: int, tokens: int) -> tuple[dict, int, float]:
    """The report, the client's peak memory apart from what it shares with the daemon, and the whole time."""
    flags = (f"--max-tokens={tokens}", f"--threads={threads}", "--raw", "--ignore-eos", "--seed=1", "--json")
    arguments = command("colibri-client", "run", "skeleton", "Hello there", *flags)
    peak = 0
    started = time.perf_counter()
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as client:
        while client.poll() is None:
            peak = max(peak, _memory(client.pid, "RssAnon", "RssFile", "VmPTE"))
            time.sleep(0.02)
        return json.load(client.stdout), peak, time.perf_counter() - started


def _measure(setting: Setting, folder: Path) -> bool:
    colibrid("serve", "--detach", "--no-preload", f"--ram={RAM}")
    indexing = _timed("add", folder, "--name=skeleton")
    colibrid("stop")
    reopening = _timed("serve", "--detach", "--no-preload", f"--ram={RAM}") + _time_opening("skeleton")
    adding_again = _timed("add", folder, "--name=skeleton")  # It reads every header, to check that the model will load.
    plan = _ask("plan", "skeleton")
    print(
        f"dense weights take {plan['dense_bytes'] / 2**30:.1f} GiB, and a token's KV state "
        f"{plan['kv_bytes_per_token'] / 1024:.0f} KiB; the least budget is {plan['min_ram_bytes'] / 2**30:.1f} GiB"
    )
    if not plan["fits"]:
        print(f"indexed in {indexing:.1f} s, and plan says that it doesn't fit --ram {RAM}")
        return indexing <= INDEX_SECONDS
    report, client_bytes, _ = _generate(setting.threads, TOKENS)
    again, _, seconds = _generate(setting.threads, 1)
    status = _ask("status")
    daemon_bytes = _memory(status["pid"], "VmHWM", "VmPTE")
    [model] = [each for each in status["models"] if each["name"] == "skeleton"]
    filled = min(1, model["experts"]["ram"] / plan["experts"]["ram"])  # a few tokens don't fill a small model's cache
    planned = plan["dense_bytes"] + filled * plan["cache_bytes"]
    error = abs(planned / daemon_bytes - 1)
    together = daemon_bytes + client_bytes
    results = [indexing <= INDEX_SECONDS, reopening <= REOPEN_SECONDS, error <= PLAN_ERROR, together <= MEMORY_BYTES]
    print(
        f"{model['size_bytes'] / 1e9:.1f} GB in {model['experts']['total']} experts, at --ram {RAM}\n"
        f"indexed in {indexing:.1f} s, target {INDEX_SECONDS} s {verdict(results[0])}; again {adding_again:.1f} s\n"
        f"a new daemon starts and reopens it in {reopening:.1f} s, target {REOPEN_SECONDS} s {verdict(results[1])}\n"
        f"plan says {planned / 1e9:.2f} GB with {filled:.0%} of {plan['experts']['ram']} experts; the daemon peaks at "
        f"{daemon_bytes / 1e9:.2f} GB and holds {model['experts']['ram']}: {error:.1%} off, "
        f"target {PLAN_ERROR:.0%} {verdict(results[2])}\n"
        f"{len(report['token_ids'])} tokens, {len(set(report['token_ids']))} of them different, with "
        f"{report['expert_misses']} misses; the client adds {client_bytes / 1e9:.2f} GB: {together / 1e9:.2f} GB, "
        f"target {MEMORY_BYTES / 1e9:.0f} GB {verdict(results[3])}\n"
        f"a second client spends {seconds - again['prefill_seconds']:.1f} s outside its forward pass"
    )
    return all(results) and len(report["token_ids"]) == TOKENS


def _run(setting: Setting, write: Callable[[Path, Path], None]) -> bool:
    say("Writing the skeleton")
    folder = setting.home / "skeleton"
    try:
        write(folder, setting.checkpoint / "tokenizer.json")
        return _measure(setting, folder)
    finally:
        subprocess.run(command("colibrid", "rm", "skeleton"), capture_output=True, check=False)
        shutil.rmtree(folder, ignore_errors=True)


def run(setting: Setting) -> bool:
    return _run(
        setting, lambda folder, tokenizer: glm.write(folder, glm.CONFIG, glm.as_container, tokenizer, _is_filled)
    )


def run_flash_next(setting: Setting) -> bool:
    return _run(setting, flash_next.write)


def run_releases(setting: Setting) -> bool:
    results = []
    for name, release in RELEASES.items():
        print(name, flush=True)
        results.append(_run(setting, release.write))
        colibrid("stop")
    return all(results)
