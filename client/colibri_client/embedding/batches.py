"""Running inputs through the engine, many to a pass. An input's result is the same whichever others are beside it.

Their KV state is never committed, so nothing of a text stays in the prefix cache or on disk.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from colibri_client.embedding.inputs import Input
from colibri_client.embedding.pooling import Vector, pooled
from colibri_client.engine.engine import Engine
from colibri_client.engine.runner import Runner
from colibri_client.runtime.batch import Chunk
from colibrid.common.errors import ColibriError

MAX_BATCH_INPUTS = 64  # However short an input is, it takes a whole KV block.

Check = Callable[[], None]


def _reserved_chunks(engine: Engine, inputs: Sequence[Input], budget: int, sequences: ExitStack) -> list[Chunk]:
    """The first inputs: as many as have `budget` tokens in all and find room for their KV state, but at least one."""
    chunks: list[Chunk] = []
    for tokens, token_types in inputs:
        budget -= len(tokens)
        if chunks and budget < 0:
            break
        sequence = sequences.enter_context(engine.new_sequence())
        try:
            engine.require_room(len(tokens))
            sequence.reserve(len(tokens))
        except ColibriError:
            if not chunks:
                raise
            break
        outputs = 1 if engine.decoder.is_causal else len(tokens)
        types = None if token_types is None else token_types.tolist()
        chunks.append(Chunk(sequence, tokens.tolist(), outputs, token_types=types))
    return chunks


def _last_part(engine: Engine, chunk: Chunk, budget: int, check: Check | None) -> Chunk:
    """Compute a long input of a causal model up to its last pass."""
    tokens = chunk.tokens
    while engine.decoder.is_causal and len(tokens) > budget:
        engine.encode([chunk._replace(tokens=tokens[:budget])], check)
        tokens = tokens[budget:]
    return chunk._replace(tokens=tokens)


def pool_batch(runner: Runner, inputs: Sequence[Input], start: int, check: Check | None = None) -> list[Vector]:
    """The pooled states of one batch of inputs, from `start` on. `check` may raise to abandon it."""
    runner.stay_attached()
    engine, pipeline, budget = runner.engine, runner.pipeline, runner.prefill_chunk
    assert pipeline
    with ExitStack() as sequences:
        chunks = _reserved_chunks(engine, inputs[start : start + MAX_BATCH_INPUTS], budget, sequences)
        states = engine.encode([_last_part(engine, chunk, budget, check) for chunk in chunks], check)
    if not np.isfinite(states).all():
        raise ColibriError(f"{runner.name} gave a NaN or an infinity. Its weights may be damaged")
    ends = np.cumsum([chunk.outputs for chunk in chunks])
    return [pooled(rows, pipeline) for rows in np.split(states, ends[:-1])]
