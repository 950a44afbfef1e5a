"""A long prompt that is sent again after a restart, and what saving its state costs."""

import json
import subprocess
import time
from contextlib import closing
from operator import truediv
from pathlib import Path
from statistics import median

import click
import tokenizers

import colibri_client
from benchmarks.latency import command
from benchmarks.setting import Setting, colibrid, spread, verdict
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import Report

ROUNDS, PROMPT_TOKENS, DECODE_TOKENS = 5, 2000, 512
CACHED_TARGET, SPEED_TARGET, CPU_TARGET = 1950, 20, 0.03


def _send(setting: Setting, text: str) -> dict:
    flags = ("--raw", "--max-tokens=16", "--temperature=0", f"--threads={setting.threads}", "--json")
    return json.loads(subprocess.check_output(command("colibri-client", "run", "granite", *flags), input=text.encode()))


def _restart(is_preloaded: bool) -> None:
    """Preloaded, it has all its experts back before the prompt comes, as the first one had."""
    colibrid("stop")
    colibrid("serve", "--detach", *["--no-preload"] * (not is_preloaded))
    with colibri_client.connect() as daemon:
        used = -1
        while used != (used := daemon.status()["ram"]["used_bytes"]):
            time.sleep(0.5)


def _cpu_seconds(pid: int) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def _saving_share(setting: Setting, seed: int) -> float:
    """All of the daemon's CPU time, of which saving is a part, against the client's."""
    with closing(Runner("granite", None, None, setting.threads, None)) as runner, colibri_client.connect() as daemon:
        options = {"max_tokens": DECODE_TOKENS, "ignore_eos": True, "seed": seed, "temperature": 1, "draft": 0}
        pieces, pid = runner.generate(setting.prose()[seed:][:20], options, Report()), daemon.status()["pid"]
        next(pieces)
        saved, theirs, ours = daemon.status()["kv"]["disk_bytes"], _cpu_seconds(pid), time.process_time()
        list(pieces)
        ours = time.process_time() - ours
        time.sleep(0.2)
        share = (_cpu_seconds(pid) - theirs) / ours
        if daemon.status()["kv"]["disk_bytes"] == saved:
            raise click.ClickException("nothing was saved")
    return share


def run(setting: Setting) -> bool:
    text = tokenizers.Tokenizer.from_file(str(setting.checkpoint / "tokenizer.json")).decode(
        setting.prose()[:PROMPT_TOKENS]
    )
    firsts, agains, colds, shares = [], [], [], []
    _send(setting, text)
    for round_ in range(setting.rounds or ROUNDS):
        colibrid("kv", "clear")
        for reports, is_preloaded in ((firsts, True), (colds, False), (agains, True)):
            _restart(is_preloaded)
            reports.append(_send(setting, text))
        shares.append(_saving_share(setting, round_))
    if len({tuple(report["token_ids"]) for report in firsts + agains + colds}) > 1:
        raise click.ClickException("the restored state gave another answer")
    colibrid("kv", "clear")
    first, again, cold = ([report["prefill_seconds"] for report in reports] for reports in (firsts, agains, colds))
    ratios, cached = list(map(truediv, first, again)), min(each["cached_tokens"] for each in agains)
    results = [cached >= CACHED_TARGET, median(ratios) >= SPEED_TARGET, median(shares) < CPU_TARGET]
    print(
        f"{cached} of {firsts[0]['prompt_tokens']} tokens cached, target {CACHED_TARGET} {verdict(results[0])}\n"
        f"prefill takes {median(first):.2f} s, and {median(again):.3f} s after a restart: {spread(ratios)} times as "
        f"fast, target {SPEED_TARGET} {verdict(results[1])}\n"
        f"  with no expert in RAM either, {median(cold):.2f} s: {spread(list(map(truediv, first, cold)))}\n"
        f"the daemon's CPU time, in percent of the decode's: {spread([100 * share for share in shares])}, "
        f"target {100 * CPU_TARGET:.0f} {verdict(results[2])}"
    )
    return all(results)
