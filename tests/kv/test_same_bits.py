"""In every family, a token's logits have the same bits however its sequence got there."""

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import colibri_client
from colibri_client.runtime.batch import Chunk
from colibri_client.runtime.sequence import MAX_RECURRENT_DRAFT
from colibri_kernels.common.layout import KV_BLOCK
from colibrid.formats.families import FAMILIES
from tests.kernels.helpers import same_bits
from tests.kv.helpers import prompt
from tests.support import tiny

# A multimodal family is its text model. Windows and selections end well before the sequences do.
MODELS = {
    **{config.get("model_type", "granitemoe"): config for config in reversed(tiny.REFERENCES.values())},
    "kimi_k2": tiny.REFERENCES["deepseek"] | {"model_type": "kimi_k2"},
    "mixtral": tiny.REFERENCES["mixtral-window"],
    "qwen4_exp_text": tiny.FLASH_NEXT | tiny.WITH_HEAD | {"indexer_budget": 72},
}
QUICK = ("qwen4_exp_text", "deepseek_v4")
CHUNKS = st.tuples(st.just("chunk"), st.integers(1, 70), st.integers(0, 9))  # and the size of another beside it
STEPS = st.one_of(
    CHUNKS,
    st.tuples(st.just("draft"), st.integers(0, MAX_RECURRENT_DRAFT), st.integers(0, MAX_RECURRENT_DRAFT)),
    st.tuples(st.just("fail"), st.integers(1, 40), st.just(0)),
    st.tuples(st.just("resume"), st.integers(0, 2), st.integers(1, 60)),  # in which client, and a snapshot how far on
)
# A restart takes too long to be drawn often. These come after windows have moved on, and in the middle of a group.
RESTARTS = [("chunk", 70, 3), ("chunk", 67, 0), ("restart", 1, 9), ("draft", 3, 1), ("chunk", 70, 0), ("restart", 2, 1)]


def interrupt():
    raise InterruptedError


def test_every_family_that_generates_is_listed():
    assert MODELS.keys() == {name for name, each in FAMILIES.items() if not (each.is_multimodal or each.is_encoder)}


@pytest.mark.parametrize("family", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in MODELS])
def test_no_bit_depends_on_chunks_batches_threads_drafts_failures_snapshots_or_restarts(sandbox, tmp_path, family):
    folder = tiny.write_model(tmp_path / "m", **MODELS[family])
    clients = [colibri_client.load(folder, threads=threads) for threads in (1, 2, 3)]
    tokens = prompt(1000)
    expected = clients[0].logits(tokens)
    salts = iter(range(1000))

    def restart():
        for each in clients:
            each.close()
        sandbox.colibrid("stop")
        clients[:] = [colibri_client.load(folder, threads=threads) for threads in (1, 2, 3)]

    @settings(max_examples=20, suppress_health_check=list(HealthCheck))
    @given(st.lists(STEPS, min_size=4, max_size=12))
    @example(RESTARTS)
    def check(steps):
        salt = str(next(salts))
        engine = clients[0]._runner.engine
        sequence = engine.new_sequence()
        sequence.resume(tokens, salt)
        for kind, size, other in [("chunk", 64, 0), *steps, ("chunk", 2, 0)]:
            done = len(sequence.tokens)
            if kind in ("resume", "restart"):
                sequence.close()
                engine.bytes_read()  # by then the daemon has its snapshot
                if kind == "restart":
                    restart()
                engine = clients[size]._runner.engine
                sequence = engine.new_sequence()
                known = sequence.resume(tokens, salt, [done + other])
                assert known == done if sequence.max_draft else known >= done - KV_BLOCK
                continue
            if kind == "fail":
                with pytest.raises(InterruptedError):
                    engine.forward([Chunk(sequence, [7] * size, 0)], interrupt)
                continue
            if kind == "chunk":
                with engine.new_sequence() as beside:
                    before = [Chunk(beside, [9] * other, 0)] if other else []
                    logits = engine.forward([*before, Chunk(sequence, tokens[done : done + size], size)])
            else:
                assert sequence.reserve_draft(size) == size
                kept = 1 + min(size, other)
                draft = tokens[done : done + kept] + [258] * (1 + size - kept)
                logits = engine.forward([Chunk(sequence, draft, 1 + size, size)])[:kept]
                sequence.accept(kept)
            assert same_bits(logits, expected[done : len(sequence.tokens)])
            sequence.commit(tokens[len(sequence.tokens)])
        sequence.close()

    check()
    for each in clients:
        each.close()
