"""The benchmarks are too slow to run here. These hold the parts that their figures rest on."""

import numpy as np
import pytest
from click.testing import CliRunner
from gguf import GGMLQuantizationType as Type

import colibri_client
from benchmarks import commands, glm_layers, streaming, widening
from benchmarks.__main__ import SUITES, main
from benchmarks.matches import bytes_per_token
from benchmarks.setting import Setting, colibrid
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.sandbox import ROOT


def test_every_suite_loads_and_is_documented():
    assert CliRunner().invoke(main, ["--help"]).exit_code == 0
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in SUITES if f"`{name}`" not in pages] == []


def test_a_widened_model_is_the_same_function(sandbox, small, tmp_path):
    paths = [write_gguf(small, tmp_path / "narrow.gguf", Type.Q4_0), tmp_path / "wide.gguf"]
    widening.widen_gguf(*paths)
    with colibri_client.load(paths[0]) as narrow, colibri_client.load(paths[1]) as wide:
        assert np.corrcoef(narrow.logits(tiny.TOKENS).ravel(), wide.logits(tiny.TOKENS).ravel())[0, 1] > 0.99
    sizes = [bytes_per_token(path) for path in paths]
    assert sizes[1] > 3 * sizes[0]


def test_a_timed_answer_comes_from_the_command_and_decodes_what_was_asked(sandbox, small):
    prompt = commands.prompt_of(str(small), "All work and no play. " * 50, 40)
    assert 30 < len(prompt.tokens) <= 40
    answer = commands.answer(str(small), 1, prompt, decoded_tokens=5, seed=0)
    assert len(prompt.tokens) / answer.prefill_rate + 5 / answer.decode_rate == pytest.approx(answer.seconds)


def test_a_cold_turn_counts_what_the_daemon_reads(sandbox, small, monkeypatch):
    real_answer = commands.answer  # A client counts nothing that the daemon has loaded unasked, which may be all.
    monkeypatch.setattr(commands, "answer", lambda *arguments: real_answer(*arguments)._replace(bytes_read=0))
    colibrid("add", small, "--name=small")
    prompt = commands.prompt_of("small", "All work and no play. " * 50, 40)
    colibrid("stop")
    answer, _ = streaming.our_turn(Setting(small, sandbox.home, threads=1, rounds=1), "small", 2**26, [(prompt, 0, 0)])
    assert answer.bytes_read >= bytes_per_token(small)


@pytest.mark.slow
def test_the_layers_suite_measures_a_model_that_is_all_in_memory(sandbox, small, monkeypatch, capsys):
    monkeypatch.setitem(glm_layers.CONFIG, "vocab_size", 259)
    monkeypatch.setattr(glm_layers, "DEEP_TOKENS", glm_layers.PREFILL_TOKENS)
    monkeypatch.setattr(glm_layers, "RAM", "64M")
    colibrid("add", small, "--name=layers")
    glm_layers.measure(Setting(small, sandbox.home, threads=1, rounds=1), "tiny", small)
    assert f"tiny: {bytes_per_token(small) / 1e6:.0f} MB a token at" in capsys.readouterr().out
