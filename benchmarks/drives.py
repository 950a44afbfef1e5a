"""Several drives: folders whose reads are throttled, under a real daemon and a real client."""

import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

import click
import numpy as np

import colibri_client
from benchmarks.setting import Setting, colibrid, spread, verdict
from colibri_client.batch import Chunk
from colibri_client.runner import Runner
from tests.support.faulty import write_rules

# Slow enough that reading, not computing, sets the pace.
OWN_RATE, MIRROR_RATE = 100e6, 50e6
RAM, TOKENS, ROUNDS, TARGET = "200M", 10, 3, 0.85
MIRRORS = {"whole": [], "compressed": ["--compress"], "partial": ["--budget=450M"], "breaking": []}


@contextmanager
def _daemon(rules: Path) -> Iterator[None]:
    arguments = [sys.executable, "-m", "tests.support.faulty", str(rules), "serve", f"--ram={RAM}", "--no-preload"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert daemon.stderr
            next(line for line in daemon.stderr if "listening" in line)
            yield
        finally:
            daemon.terminate()


def _bytes_read() -> int:
    with colibri_client.connect() as daemon:
        return int(sum(drive["bytes_read"] for drive in daemon.status()["drives"]))


def _decode(setting: Setting, folder: Path, mirror: Path | None, breaks: bool) -> tuple[float, np.ndarray]:
    """The bytes read in a second of decoding, and the logits."""
    rules, speeds = folder / "rules.json", {setting.granite: {"rate": OWN_RATE}, mirror: {"rate": MIRROR_RATE}}
    write_rules(rules, speeds)
    with _daemon(rules), closing(Runner("granite", None, None, setting.threads, None)) as runner:
        sequence, logits = runner.engine.new_sequence(), []
        for position, token in enumerate(setting.prose()[: 1 + TOKENS]):
            if position == 1:
                read, started = _bytes_read(), time.perf_counter()
            if breaks and position == TOKENS // 2:
                write_rules(rules, speeds | {mirror: {"errno": 5}})
            logits.append(runner.engine.forward([Chunk(sequence, [token], 1)]))
        return (_bytes_read() - read) / (time.perf_counter() - started), np.vstack(logits)


def run(setting: Setting) -> bool:
    shares, results = defaultdict(list), []
    with tempfile.TemporaryDirectory(dir=setting.home) as name:
        folder = Path(name)
        _, expected = _decode(setting, folder, None, False)
        for kind, flags in MIRRORS.items():
            with ExitStack() as resources:
                colibrid("mirror", "granite", folder / "mirror", *flags)
                resources.callback(colibrid, "mirror", "granite", folder / "mirror", "--forget")
                colibrid("stop")
                os.sync()
                for _ in range(1 if kind == "breaking" else setting.rounds or ROUNDS):
                    rate, logits = _decode(setting, folder, folder / "mirror", kind == "breaking")
                    if logits.tobytes() != expected.tobytes():
                        raise click.ClickException(f"the {kind} mirror changed the logits")
                    shares[kind].append(rate / (OWN_RATE + MIRROR_RATE))
            line = f"{kind:10} mirror: identical logits; share of the two drives' sum {spread(shares[kind])}"
            if kind == "whole":
                results.append(median(shares[kind]) >= TARGET)
                line += f", target {TARGET} {verdict(results[-1])}"
            print(line)
    return all(results)
