"""What every suite works in: a home of its own with Granite in it, and a way to state a verdict."""

import multiprocessing
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any, NamedTuple

import click
import numpy as np
import tokenizers

from benchmarks import importance, peer_weights
from benchmarks.latency import command
from colibrid.common.terminal import say

# Long enough for the last contender's threads to have gone to sleep.
SETTLE_SECONDS = 0.3
IMATRIX = "-imatrix"  # after the name of a quantisation that is made with an importance matrix


class Setting(NamedTuple):
    checkpoint: Path
    home: Path
    threads: int
    rounds: int | None  # None leaves it to the suite

    @property
    def granite(self) -> Path:
        return self.home / "models/granite"

    def prose_text(self) -> str:
        """Real text, so that routing is real."""
        return "\n".join(topics[name] for name in ("execmodel", "objects", "types"))

    def prose(self) -> list[int]:
        return tokenizers.Tokenizer.from_file(str(self.checkpoint / "tokenizer.json")).encode(self.prose_text()).ids

    def text(self) -> Path:
        """What quality is measured on: a stretch of each topic of Python's manual, since some repeat others."""
        path = self.home / "text.txt"
        path.write_text("\n".join(dict.fromkeys(topics[name][:2000] for name in sorted(topics))))
        return path

    def imatrix(self) -> Path:
        if not (path := self.home / "imatrix.gguf").exists():
            say("Measuring an importance matrix with llama.cpp")
            importance.write_importance(self.checkpoint, path)
        return path

    def path(self, quant: str) -> Path:
        """Of Granite in one of our presets, or in one of llama.cpp's, whose names are in capitals.

        Either may end in IMATRIX. A GGUF's name stands for that file in the home.
        """
        if quant.endswith(".gguf"):
            return self.home / quant
        if quant.islower():
            return self.home / "models" / self.model(quant)
        if not (path := self.home / f"granite-{quant.lower()}.gguf").exists():
            imatrix = self.imatrix() if quant.endswith(IMATRIX) else None
            say(f"Quantising the same weights to {quant} with llama.cpp")
            with ExitStack() as resources:
                write = own_process(resources)
                write(peer_weights.write_quantised, self.checkpoint, path, quant.removesuffix(IMATRIX), imatrix)
        return path

    def model(self, quant: str) -> str:
        """Its registered name."""
        name = "granite" if quant == "int4" else f"granite-{quant.lower()}"
        if quant.endswith(".gguf"):
            name = Path(quant).stem
            colibrid("add", self.path(quant))
        elif quant.islower():
            flags = [f"--imatrix={self.imatrix()}"] if quant.endswith(IMATRIX) else []
            colibrid("pull", self.checkpoint, f"--quant={quant.removesuffix(IMATRIX)}", *flags, f"--name={name}")
        else:
            colibrid("add", self.path(quant), f"--name={name}")
        return name


def colibrid(*arguments: object) -> None:
    result = subprocess.run(command("colibrid", *map(str, arguments)), check=False, capture_output=True, text=True)
    if result.returncode:
        raise click.ClickException(result.stderr)


def own_process(resources: ExitStack) -> Callable[..., Any]:
    process = resources.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        time.sleep(SETTLE_SECONDS)
        return process.submit(function, *arguments).result()

    return call


def require_agreement(ours: np.ndarray, theirs: np.ndarray) -> None:
    """Two 4-bit roundings of one model agree closely. Wrong weights or wrong maths would not."""
    if (agreement := np.corrcoef(ours, theirs)[0, 1]) < 0.9:
        raise click.ClickException(f"the engines' logits correlate only {agreement:.2f}")


def spread(values: Sequence[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"
