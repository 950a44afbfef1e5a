"""Models that embed and rerank. An encoder's own ops run on the CPU, between its products on the card."""

import pytest

from tests.embedding.helpers import results_of
from tests.gpu.test_families import daemon, everywhere  # noqa: F401
from tests.kernels.helpers import same_bits
from tests.support.encoders import EMBEDDERS, RERANKERS, TEXTS


@pytest.mark.parametrize(("name", "quant"), [("mean", None), ("logits", None), ("mean", "int8"), ("qwen3", None)])
def test_a_model_gives_the_cpus_bits(daemon, tmp_path, name, quant):  # noqa: F811
    model = (EMBEDDERS | RERANKERS)[name](tmp_path / name)
    if quant:
        model = daemon.colibrid("pull", model, f"--quant={quant}").stdout.strip()
    results = everywhere(daemon, model, lambda runner: [results_of(runner, each) for each in (TEXTS, ["a"])])
    expected = results.pop(None)
    for placement, found in results.items():
        assert all(map(same_bits, found, expected)), placement
