"""Drafts change the number of forward passes, and never a token."""

from contextlib import closing
from statistics import mode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_client.engine.runner import Runner
from colibri_client.generation.drafts import Drafter, NgramLookup
from colibri_client.generation.report import Report
from tests.support import tiny


def answer(runner, prompt, **options):
    list(runner.generate(prompt, {"seed": 3, "ignore_eos": True, **options}, report := Report()))
    return report


@given(tokens=st.lists(st.integers(0, 2), max_size=40))
def test_a_continuation_is_what_last_followed_the_longest_match(tokens):
    earlier = [(n, end) for n in (2, 4, 8) for end in range(n, len(tokens)) if tokens[end - n : end] == tokens[-n:]]
    length, end = max(earlier, default=(0, len(tokens)))
    assert NgramLookup(tokens).continuation(1) == (length, tokens[end : end + 1])


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1.5, "top_k": 2}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("ending", [{"max_tokens": 101}, {}], ids=["to max_tokens", "to the end of the context"])
def test_drafts_change_no_token(sandbox, tmp_path, options, ending):
    model = tiny.write_model(tmp_path / "m", residual_multiplier=0.2)  # it follows its last token, so it soon repeats
    with closing(Runner(model, None, 200, None, None)) as runner:
        plain = answer(runner, tiny.TOKENS[:30], draft=0, **options, **ending)
        for draft in (1, 4, 15, "auto"):
            drafted = answer(runner, tiny.TOKENS[:30], draft=draft, **options, **ending)
            assert (drafted.token_ids, drafted.finish_reason) == (plain.token_ids, "length")
            assert drafted.decoded_tokens == len(plain.token_ids) - 1
            if draft != "auto":
                assert 0 < drafted.accepted_tokens <= drafted.drafted_tokens
                assert drafted.forwards == plain.forwards - drafted.accepted_tokens
                assert not options["temperature"] or drafted.accepted_tokens < drafted.drafted_tokens


def drafted_sizes(text, seconds_for):
    drafter, sizes = Drafter(text[:50], "auto"), []
    for token in text[50:]:
        drafter.append(token)
        sizes.append(len(drafter.draft(room=100)))
        drafter.note_time(sizes[-1], seconds_for(sizes[-1]))
    return mode(sizes[-50:])


def test_auto_drafts_only_while_guesses_are_good_and_cheap():
    copied, varied = list(range(50)) * 4, [token for n in range(100) for token in (1, 2, 10 + n)]
    assert drafted_sizes(copied, lambda size: 1 + size / 10) == 7
    assert drafted_sizes(copied, lambda size: 1 + size) == 0  # as when each token's experts come from disk
    assert drafted_sizes(varied, lambda size: 1 + size / 10) == 0


def test_the_flag_takes_auto_or_a_number(sandbox, small):
    for value in ("many", "-1", "16"):
        assert "draft can't be" in sandbox.client("run", small, "Hi", f"--draft={value}", code=2).stderr
    assert sandbox.answer(small, "ab" * 9, "--raw", "--draft=0", "--max-tokens=9")["drafted_tokens"] == 0
