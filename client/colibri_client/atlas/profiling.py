"""Counting the experts that a model chooses for some texts. This changes no heat, and saves no KV state."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from colibri_client.engine.runner import Runner
from colibri_client.runtime.batch import Chunk
from colibrid.common.documents import require_no_nuls
from colibrid.common.errors import ColibriError
from colibrid.ipc import protocol

BUILT_IN = sorted(Path(__file__).with_name("topics").glob("*.txt"))
FEWEST_TOKENS = 16
_MOST_CHARACTERS = 16 * protocol.MAX_TOPIC_TOKENS  # the rest of a file is never read


def read_topics(files: Sequence[Path], has_built_in: bool) -> dict[str, str]:
    """Each text, by its file's name. A user's replaces a built-in one of the same name."""
    texts: dict[str, str] = {}
    for path in files:
        name = path.stem.encode(errors="replace").decode().strip()[: protocol.MAX_TOPIC_NAME] or "unnamed"
        if name in texts:
            raise ColibriError(f"two files would both be the topic {name!r}. Rename one, or join them")
        try:
            with path.open(encoding="utf-8-sig") as file:
                texts[name] = file.read(_MOST_CHARACTERS)
        except UnicodeDecodeError as error:
            raise ColibriError(f"{path} is not UTF-8 text: {error.reason}") from error
        require_no_nuls(texts[name], path)
        if not texts[name].strip():
            raise ColibriError(f"{path} is empty")
    texts = (read_topics(BUILT_IN, False) if has_built_in else {}) | texts
    if not 2 <= len(texts) <= protocol.MAX_TOPICS:
        raise ColibriError(f"an atlas compares 2 to {protocol.MAX_TOPICS} topics, not {len(texts)}")
    return texts


def _require_experts(runner: Runner) -> None:
    if not runner.engine.experts.count:
        raise ColibriError(f"{runner.name} is a dense model: it has no experts to make an atlas of")


def tokenise(runner: Runner, texts: dict[str, str], most_tokens: int) -> dict[str, list[int]]:
    tokenizer, start = runner.tokenizer, runner.tokenizer.start_tokens
    encoded = {name: (start + tokenizer.encode_plain(x))[:most_tokens] for name, x in texts.items()}
    for name, tokens in encoded.items():
        if len(tokens) < FEWEST_TOKENS:
            raise ColibriError(f"the topic {name!r} has {len(tokens)} tokens, and needs {FEWEST_TOKENS} or more")
    return encoded


def profile(runner: Runner, name: str, tokens: list[int], advance: Callable[[int], None]) -> protocol.Topic:
    _require_experts(runner)
    engine, routing_counts = runner.engine, runner.engine.misses.routing_counts
    routing_counts.is_profiling, counts = True, np.zeros_like(routing_counts.counts)
    size = runner.prefill_chunk
    for start in range(0, len(tokens), runner.context.tokens):
        window = tokens[start : start + runner.context.tokens]
        with engine.new_sequence() as sequence:
            for first in range(0, len(window), size):
                chunk = window[first : first + size]
                engine.forward([Chunk(sequence, chunk, 0)])
                counts += routing_counts.counts
                advance(len(chunk))
    return protocol.Topic(name, len(tokens), counts.astype("<u2").tobytes())
