"""Two drives at 2:1. How much of their sum is used, and whether any mirror changes a logit."""

import errno
import shutil
from statistics import median

import click

from benchmarks.setting import Setting, colibrid, spread, verdict
from benchmarks.throttled import decode

# Slow enough that reading, not computing, sets the pace.
OWN_RATE = 100e6
MIRROR_RATE = 50e6
ROUNDS = 3
TARGET = 0.85
MIRRORS = {"whole": [], "compressed": ["--compress"], "partial": ["--budget=450M"]}


def run(setting: Setting) -> bool:
    mirror = setting.home / "mirror"
    results = []
    rules = {setting.granite: {"rate": OWN_RATE}, mirror: {"rate": MIRROR_RATE}}
    expected = decode(setting, "granite", {}).logits
    try:
        for kind, flags in MIRRORS.items():
            colibrid("mirror", "granite", mirror, *flags)
            colibrid("stop")
            runs = [decode(setting, "granite", rules) for _ in range(setting.rounds or ROUNDS)]
            broken = decode(setting, "granite", rules, from_halfway={mirror: {"errno": errno.EIO}})
            if any(each.logits != expected for each in (*runs, broken)):
                raise click.ClickException(f"the {kind} mirror changed the logits")
            shares = [each.bytes_per_second / (OWN_RATE + MIRROR_RATE) for each in runs]
            results.append(median(shares) >= TARGET)
            print(
                f"{kind} mirror: {spread(shares)} of the two drives' sum, target {TARGET} {verdict(results[-1])}. "
                "Identical logits, also when it breaks halfway"
            )
    finally:
        if mirror.exists():
            colibrid("mirror", "granite", mirror, "--forget")
            shutil.rmtree(mirror)
    return all(results)
