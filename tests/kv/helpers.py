from contextlib import closing, suppress

import numpy as np

import colibri_client
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import Report
from colibri_client.runtime.batch import Chunk
from tests.support.sandbox import wait_until

BLOCK_BYTES = 24576  # of the small model
FILE_BYTES = BLOCK_BYTES + 4096


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def opened(model, chunk=None):
    return closing(Runner(model, None, None, None, chunk))


def answer(runner, tokens, **options):
    list(
        runner.generate(tokens, {"temperature": 0, "max_tokens": 4, "ignore_eos": True, **options}, report := Report())
    )
    return report


def answer_once(model, tokens, **options):
    """From a client of its own, so that only the daemon can know the prompt."""
    with opened(model) as runner:
        return answer(runner, tokens, **options)


def last_logits(runner, tokens):
    """How many tokens were known, and the logits after all of them."""
    with runner.engine.new_sequence() as sequence:
        known = sequence.resume(tokens)
        return known, runner.engine.forward([Chunk(sequence, tokens[known:], 1)])[0]


def listing():
    with colibri_client.connect() as daemon:
        return daemon.list_kv()


def saved_files(sandbox):
    """Once all that is to be saved has been."""

    def files():
        return sorted((sandbox.home / "state/kv").rglob("*.coli_kv"))

    def is_done():
        status = sandbox.status()
        with suppress(FileNotFoundError):
            return not status["clients"] and sum(path.stat().st_size for path in files()) == status["kv"]["disk_bytes"]

    wait_until(is_done)
    return files()


def chat(sandbox, lines, *arguments, **options):
    flags = ("--temperature=0", "--max-tokens=12", "--verbose")
    return sandbox.client("chat", *flags, *arguments, stdin="".join(f"{line}\n" for line in lines).encode(), **options)


def conversation(name):
    with colibri_client.connect() as daemon:
        return daemon.read_conversation(name)
