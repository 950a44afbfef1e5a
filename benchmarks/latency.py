"""Whole commands, from the start of the process to their first byte of output."""

import subprocess
import sys
import time
from pathlib import Path


def command(name: str, *arguments: str) -> list[str]:
    return [str(Path(sys.executable).with_name(name)), *arguments]


def seconds_to_first_byte(arguments: list[str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        first = process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    if process.returncode or not first:
        raise RuntimeError(f"{arguments} failed")
    return seconds
