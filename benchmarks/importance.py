"""An importance matrix for a checkpoint, from llama.cpp's own `llama-imatrix`."""

import difflib
import heapq
import inspect
import pickletools
import shutil
import subprocess
from importlib.resources import files
from pathlib import Path

import click
from gguf import GGMLQuantizationType

from tests.support.gguf_files import write_gguf

CHUNKS = 32  # of 512 tokens


def calibration_text() -> str:
    """Prose on many subjects, and some code. None of it is in the text that quality is measured on."""
    topics = sorted(files("colibri_client.atlas").joinpath("topics").iterdir(), key=lambda topic: topic.name)
    prose = [topic.read_text() for topic in topics]
    notes = [heapq.__about__, inspect.getdoc(difflib.SequenceMatcher), inspect.getsource(pickletools)[:8000]]
    return "\n\n".join([*prose, *notes, inspect.getsource(shutil)])


def write_importance(checkpoint: Path, target: Path) -> None:
    program = shutil.which("llama-imatrix")
    if not program:
        raise click.ClickException("this needs llama.cpp's llama-imatrix on PATH: llama-cpp-python doesn't include it")
    text = target.with_suffix(".txt")
    text.write_text(calibration_text())
    model = write_gguf(checkpoint, target.with_suffix(".q8"), GGMLQuantizationType.Q8_0)
    command = [program, "--model", model, "--file", text, "--output", target, "--chunks", str(CHUNKS), "--no-ppl"]
    subprocess.run(command, check=True, capture_output=True)
    model.unlink()
    text.unlink()
