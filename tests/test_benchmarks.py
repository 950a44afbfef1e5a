"""The benchmarks are too slow to run here. These hold the parts that their figures rest on."""

import numpy as np
from click.testing import CliRunner

import colibri_client
from benchmarks import widening
from benchmarks.__main__ import SUITES, main
from tests.support import tiny
from tests.support.sandbox import ROOT


def test_every_suite_loads_and_is_documented():
    assert CliRunner().invoke(main, ["--help"]).exit_code == 0
    pages = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [name for name in SUITES if f"`{name}`" not in pages] == []


def test_a_widened_model_is_the_same_function(sandbox, small, tmp_path):
    sandbox.colibrid("pull", small, "--quant=int4", f"--to={tmp_path / 'narrow'}")
    widening.widen_ours(tmp_path / "narrow", tmp_path / "wide")
    with colibri_client.load(tmp_path / "narrow") as narrow, colibri_client.load(tmp_path / "wide") as wide:
        assert np.corrcoef(narrow.logits(tiny.TOKENS).ravel(), wide.logits(tiny.TOKENS).ravel())[0, 1] > 0.99
    sizes = [(tmp_path / name / "experts-000.safetensors").stat().st_size for name in ("narrow", "wide")]
    assert sizes[1] > widening.REPEATS / 2 * sizes[0]
