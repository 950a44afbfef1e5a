"""Decoding with an eighth of the experts in RAM, under a real daemon whose folders are throttled like drives."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.commands import daemon_bytes_read
from benchmarks.setting import Setting
from colibri_client.engine.runner import Runner
from colibri_client.runtime.batch import Chunk
from tests.support.faulty import write_rules

RAM = "180M"
TOKENS = 10
Rules = dict[Path, dict[str, float]]


class Decoded(NamedTuple):
    tokens_per_second: float
    bytes_per_second: float
    logits: bytes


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


def decode(setting: Setting, model: str, rules: Rules, from_halfway: Rules | None = None) -> Decoded:
    path = setting.home / "rules.json"
    write_rules(path, rules)
    with _daemon(path), closing(Runner(model, None, None, setting.threads, None)) as runner:
        sequence = runner.engine.new_sequence()
        logits = []
        for position, token in enumerate(setting.prose()[: 1 + TOKENS]):
            if position == 1:
                read = daemon_bytes_read()
                started = time.perf_counter()
            if from_halfway and position == TOKENS // 2:
                write_rules(path, rules | from_halfway)
            logits.append(runner.engine.forward([Chunk(sequence, [token], 1)]))
        seconds = time.perf_counter() - started
        return Decoded(TOKENS / seconds, (daemon_bytes_read() - read) / seconds, np.vstack(logits).tobytes())
