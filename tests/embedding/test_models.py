"""Tiny models against sentence-transformers' recorded results, in place and pulled."""

import json

import numpy as np
import pytest

from colibrid.common.errors import ColibriError
from colibrid.formats.tasks import pipeline_of
from tests.embedding.helpers import embed, loaded, results_of, scores
from tests.kernels.helpers import same_bits
from tests.support import encoders
from tests.support.encoders import EMBEDDERS, RERANKER, RERANKERS, TEXTS, modules, pooling

MODELS = EMBEDDERS | RERANKERS


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_sentence_transformers(daemon, tmp_path, name):
    with loaded(MODELS[name](tmp_path / name)) as runner:
        np.testing.assert_allclose(results_of(runner), np.load(encoders.RECORDED)[name], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["mean", "qwen3", "logits"])
def test_an_input_has_the_same_bits_alone_and_in_any_batch(daemon, tmp_path, name):
    texts = [*TEXTS, *(TEXTS[-1][:length] for length in range(1, 70))]
    with loaded(MODELS[name](tmp_path / name), threads=1) as runner:
        alone = np.concatenate([results_of(runner, [text]) for text in texts])
    for threads, prefill_chunk in [(3, 4096), (2, 50)]:
        with loaded(tmp_path / name, threads, prefill_chunk) as runner:
            assert same_bits(results_of(runner, texts[::-1])[::-1], alone)


def test_short_inputs_share_a_pass_and_leave_no_state(daemon, tmp_path, monkeypatch):
    with loaded(encoders.write_qwen3(tmp_path / "m")) as runner:
        passes, encode = [], runner.engine.encode
        monkeypatch.setattr(runner.engine, "encode", lambda chunks, check: passes.append(len(chunks)) or encode(chunks))
        embed(runner, ["abc"] * 100 + ["a" * 600])
    assert passes == [64, 36, 1, 1]
    assert not json.loads(daemon.colibrid("kv", "list", "--json").stdout)["prefixes"]


@pytest.mark.slow_variants
@pytest.mark.parametrize("name", ["every-mode", "qwen3", "logits"])
def test_a_pull_changes_no_bit_unless_it_is_told_to_quantise(daemon, tmp_path, name):
    folder = MODELS[name](tmp_path / f"to-pull-{name}")
    exact = daemon.colibrid("pull", folder).stdout.strip()
    assert "Already have" in daemon.colibrid("pull", folder).stderr
    rounded = daemon.colibrid("pull", folder, "--quant=int8").stdout.strip()
    results = []
    for model in (folder, exact, rounded):
        with loaded(model) as runner:
            results.append(results_of(runner))
    assert same_bits(results[1], results[0])
    assert 0 < np.linalg.norm(results[2] - results[0]) < 0.1 * np.linalg.norm(results[0])
    daemon.colibrid("rm", exact)
    assert not (daemon.home / "models" / exact).exists()


def test_a_pull_from_the_hub_brings_the_pooling(daemon, hub, tmp_path):
    EMBEDDERS["prompted"](tmp_path / "hub/acme/Embedder")
    model = json.loads(daemon.colibrid("pull", "acme/Embedder", "--json").stdout)["model"]
    assert (model["task"], model["context"], model["quant"]) == ("embedding", 310, "f32")
    with loaded("acme/Embedder") as runner:
        np.testing.assert_allclose(embed(runner), np.load(encoders.RECORDED)["prompted"], atol=1e-5)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules.json": modules("Transformer", "Pooling", "Dense", "Normalize")}, "Transformer, Pooling, Dense"),
        ({"modules.json": modules("Transformer")}, "lists Transformer. Supported"),
        ({"modules.json": [{"type": "custom.Transformer"}, *modules("Transformer", "Pooling")[1:]]}, "custom"),
        ({"modules.json": [modules("Transformer")[0], modules("Pooling")[0]]}, "path of Pooling"),
        ({"1_Pooling/config.json": None}, "1_Pooling/config.json, which is missing"),
        ({"1_Pooling/config.json": {"pooling_mode": "median"}}, "median"),
        ({"sentence_bert_config.json": {"query_length": 32}}, "query_length"),
        ({"sentence_bert_config.json": {"modality_config": {"text": {}, "message": {}}}}, "message"),
        ({"config_sentence_transformers.json": {"truncate_dim": 8}}, "truncate_dim"),
        ({"config_sentence_transformers.json": {"default_prompt_name": "query"}}, "no prompt named"),
        (
            {
                "config_sentence_transformers.json": {"default_prompt_name": "q", "prompts": {"q": "Q: "}},
                "1_Pooling/config.json": {"include_prompt": False},
            },
            "include_prompt",
        ),
        ({"config.json": {"model_type": "qwen3"}}, "mean pooling. A causal model supports only lasttoken"),
        (
            {
                "config.json": encoders.BERT | RERANKER | {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}},
                "modules.json": None,
            },
            "Tanh",
        ),
    ],
)
def test_a_pipeline_that_we_would_not_honour_is_refused_by_name(files, message):
    given = {"config.json": encoders.BERT} | pooling("mean_tokens") | files
    with pytest.raises(ColibriError, match=message):
        pipeline_of({name: json.dumps(value) for name, value in given.items() if value is not None})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        (RERANKER | {"id2label": {"0": "no", "1": "yes"}}, "2 labels"),
        ({"num_attention_heads": 4}, "divide"),
        ({"files": {"modules.json": modules("Transformer", "Pooling", "Dense")}}, "Dense"),
    ],
)
def test_a_model_that_we_would_not_honour_is_not_added(daemon, tmp_path, changes, message):
    folder = encoders.write_bert(tmp_path / "refused", **changes)
    assert message in daemon.colibrid("add", folder, code=1).stderr
    assert "refused" not in [model["name"] for model in daemon.status()["models"]]


def test_a_pair_is_refused_by_a_model_with_one_token_type(daemon, tmp_path):
    with (
        loaded(encoders.write_bert(tmp_path / "m", **RERANKER, type_vocab_size=1)) as runner,
        pytest.raises(ColibriError, match="token types"),
    ):
        scores(runner)
