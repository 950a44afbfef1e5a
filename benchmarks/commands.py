"""Our side of a match, as users get it: a new `colibri-client run --json` process, which samples."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import click

import colibri_client
from benchmarks.latency import command

SAMPLING = {"temperature": 0.7, "top_k": 40, "top_p": 0.95}  # our defaults. The peer gets the same


class Prompt(NamedTuple):
    text: str
    tokens: list[int]


class Answer(NamedTuple):
    """What either engine reports of one generation."""

    prefill_rate: float
    decode_rate: float  # 0 if the answer was one token
    bytes_read: int
    seconds: float


def _run(model: str, text: str, *flags: str) -> Any:
    arguments = command("colibri-client", "run", model, "--raw", "--json", *flags)
    result = subprocess.run(arguments, input=text, capture_output=True, text=True, check=False)
    if result.returncode:
        raise click.ClickException(result.stderr)
    return json.loads(result.stdout)


def prompt_of(model: str, text: str, most_tokens: int) -> Prompt:
    """As much of the text's start as fits so many of this model's tokens."""
    end = min(len(text), 8 * most_tokens)
    while len(tokens := _run(model, text[:end], "--show-prompt")["token_ids"]) > most_tokens:
        end = min(end - 1, end * most_tokens // len(tokens))
    return Prompt(text[:end], tokens)


def answer(model: str, threads: int, prompt: Prompt, decoded_tokens: int, seed: int) -> Answer:
    """It makes no drafts and reuses no prompt, since the peer does neither."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SAMPLING.items()]
    flags += [f"--threads={threads}", f"--max-tokens={decoded_tokens + 1}", f"--seed={seed}"]
    report = _run(model, prompt.text, "--ignore-eos", "--no-prompt-cache", "--draft=0", *flags)
    return Answer(
        prefill_rate=report["prompt_tokens"] / report["prefill_seconds"],
        decode_rate=report["decoded_tokens"] / report["decode_seconds"] if decoded_tokens else 0,
        bytes_read=report["bytes_read"],
        seconds=report["prefill_seconds"] + report["decode_seconds"],
    )


def daemon_bytes_read() -> int:
    """From all drives. A client's own count leaves out the hot experts that the daemon loads unasked."""
    with colibri_client.connect() as daemon:
        return int(sum(drive["bytes_read"] for drive in daemon.status()["drives"]))


def daemon_user_seconds() -> float:
    """The CPU time of all its threads, outside the kernel."""
    pid = json.loads(subprocess.check_output(command("colibrid", "status", "--json")))["pid"]
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11]) / os.sysconf("SC_CLK_TCK")
