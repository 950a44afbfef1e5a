import itertools

import numpy as np

from colibri_client.engine.tower import TowerEngine
from colibri_client.generation.report import Report


def prompt_logits(runner, messages, sizes=(1000,), prompt_cache=False):
    """After each of the prompt's tokens that is computed, in chunks of about these sizes."""
    generation = runner.new_generation(runner.encode_chat(messages), {"prompt_cache": prompt_cache}, Report())
    generation.begin(runner.engine)
    logits = []
    try:
        for size in itertools.cycle(sizes):
            if not generation.prompt_left:
                return np.concatenate(logits)
            chunk = generation.next_chunk(size)
            logits.append(runner.engine.forward([chunk._replace(outputs=len(chunk.tokens))]))
    finally:
        generation.close()


def asking(*images, text="What is this? Tell me all about it, and take your time."):
    return [{"role": "user", "content": text, "images": list(images)}]


def count_tower_runs(monkeypatch):
    runs = []
    embed = TowerEngine.embed
    monkeypatch.setattr(TowerEngine, "embed", lambda *arguments: runs.append(arguments[0]) or embed(*arguments))
    return runs
