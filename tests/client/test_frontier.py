"""What is particular to DeepSeek V4, GLM-5.3 and Inkling 2: their releases' encodings, hash routing, and loops."""

import json

import ml_dtypes
import numpy as np
import pytest

from colibri_client.experts.prefetch import PrefetchThrottle
from colibri_client.runtime.batch import Chunk
from colibrid.formats.folders import read_manifest
from tests.client.test_logits import logits_of
from tests.kernels.helpers import same_bits
from tests.kv.helpers import opened
from tests.support import tiny
from tests.support.frontier_releases import RELEASES, write_release
from tests.support.gguf_files import write_gguf


@pytest.mark.slow_variants
@pytest.mark.parametrize("family", RELEASES)
def test_a_release_runs_in_place_and_pulled(sandbox, tmp_path, family):
    expected = logits_of(write_release(tmp_path / "decoded", family, is_decoded=True))
    folder = write_release(tmp_path / "release", family, shards=3)
    sandbox.colibrid("pull", folder, "--name=pulled", *(["--quant=int8"] if family == "glm5_next" else []))
    for model, error in ((folder, 0.02), ("pulled", 0.2)):
        found = logits_of(model)
        assert np.median(np.abs(found - expected)) < error  # activations are in int8, and KV state in float16
        assert same_bits(logits_of(model, prefill_chunk=7), found)
    assert not sandbox.model_status("pulled")["warnings"]


@pytest.mark.parametrize(
    ("family", "expected"),
    [("deepseek_v4", ["gguf-mxfp4-v1"] * 5), ("inkling", ["gguf-nvfp4-scaled-v1"] * 6 + ["int8-tile-v1"])],
)
def test_a_pull_keeps_each_layers_experts_at_the_bits_that_their_makers_chose(sandbox, tmp_path, family, expected):
    sandbox.colibrid("pull", write_release(tmp_path / "release", family), "--to", tmp_path / "pulled", "--name=m")
    experts = read_manifest(tmp_path / "pulled").experts
    assert [x.matrices["down"].encoding for x in experts if x.index == 0] == expected


def test_a_gguf_that_states_an_mtp_layer_and_counts_none_keeps_its_last_layer(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "m", **tiny.V4_RELEASED | {"num_nextn_predict_layers": 0})
    path = write_gguf(folder, tmp_path / "ds4.gguf", metadata={"deepseek4.nextn_predict_layers": 1})
    np.testing.assert_allclose(logits_of(path), logits_of(folder), atol=1e-4)


def test_a_dspark_drafter_is_left_out_by_name(sandbox, tmp_path):
    def edit(weights):
        weights["mtp.0.main_proj.weight"] = weights.pop("mtp.0.e_proj.weight")

    sandbox.colibrid("add", tiny.write_model(tmp_path / "m", edit=edit, **tiny.V4_RELEASED))
    assert "is DSpark" in sandbox.model_status("m")["warnings"][0]


def test_inklings_context_limit_has_another_key(sandbox, tmp_path):
    config = tiny.INKLING | {"max_position_embeddings": None, "model_max_length": 700}
    folder = tiny.write_model(tmp_path / "m", **config)
    assert "is 700" in sandbox.colibrid("plan", folder, "--context=701", code=1).stderr


def test_hash_routing_is_prefetched_exactly_even_while_guesses_are_paused(sandbox, tmp_path, monkeypatch):
    config = tiny.V4_RELEASED | {"num_hash_layers": 4, "moe_intermediate_size": 1900, "num_nextn_predict_layers": 0}
    folder = tiny.write_model(tmp_path / "m", **config | {"n_routed_experts": 16, "num_experts_per_tok": 2})
    monkeypatch.setattr(PrefetchThrottle, "is_paused", True)
    expected = logits_of(folder, tiny.TOKENS[:30])
    sandbox.colibrid("stop")
    sandbox.serve("22M")
    with opened(folder, chunk=1) as runner:
        assert same_bits(runner.logits(tiny.TOKENS[:30]), expected)
        predictor = runner.engine.misses.predictor
        assert (predictor.right > 60, predictor.wrong) == (True, 0)


@pytest.mark.parametrize("expert", [-1, 7])
def test_a_routing_table_that_names_no_expert_is_refused(sandbox, tmp_path, expert):
    def edit(weights):
        weights["layers.1.ffn.gate.tid2eid"] = weights["layers.1.ffn.gate.tid2eid"].astype(np.int32)
        weights["layers.1.ffn.gate.tid2eid"][200, 1] = expert

    folder = tiny.write_model(tmp_path / "m", edit=edit, **tiny.V4_RELEASED)
    assert "tid2eid names an expert outside" in sandbox.client("run", folder, "Hi", code=1).stderr


@pytest.mark.parametrize("ram", ["20G", "17M"])
def test_a_looped_layers_experts_are_cached_once_and_counted_at_each_visit(sandbox, tmp_path, ram):
    folder = tiny.write_model(tmp_path / "m", dtype=ml_dtypes.bfloat16, **tiny.INKLING | {"intermediate_size": 3800})
    sandbox.serve(ram)
    with opened(folder) as runner, runner.engine.new_sequence() as sequence:
        counted = runner.engine.misses.routing_counts
        report = counted._report
        reported = np.zeros((7, 7), np.int64)

        def watched(*arguments):
            made = report(*arguments)
            reported.flat[made.experts] += np.array(made.counts, np.int64)
            return made

        counted._report = watched
        for token in tiny.TOKENS[:10]:
            runner.engine.forward([Chunk(sequence, [token], 1)])
        runner.engine.bytes_read()
        assert reported.sum(axis=1).tolist() == [30, 30, 90, 90, 90, 90, 30]
        assert counted.hits + counted.misses == reported.sum()
        assert (counted.misses > 49) == (ram == "17M")
    assert sandbox.model_status("m")["experts"]["total"] == 49


@pytest.mark.parametrize(
    ("config", "changes", "named"),
    [
        (tiny.V4_RELEASED, {"compress_ratios": [0, 4, 16, 4]}, "compress_ratios"),
        (tiny.V4_RELEASED, {"compress_ratios": [0, 4]}, "an entry for each of 4 layers"),
        (tiny.V4_RELEASED, {"scoring_func": "softmax"}, "scoring_func"),
        (tiny.V4_RELEASED, {"qk_rope_head_dim": 24}, "qk_rope_head_dim"),
        (tiny.V4_RELEASED, {"hc_mult": 17}, "hc_mult"),
        (tiny.GLM5_NEXT, {"index_kpool_always_select_tail": False}, "always_select_tail"),
        (tiny.GLM5_NEXT, {"index_topk": 41}, "whole pools of 4"),
        (tiny.GLM5_NEXT, {"indexer_types": ["full", "shared", "full", "full"]}, "a full indexer"),
        (tiny.INKLING, {"loop_config": {"core_start": 2, "core_end": 5}}, "whole blocks of 2 layers"),
        (tiny.INKLING, {"unpadded_vocab_size": 265}, "unpadded_vocab_size"),
        (tiny.INKLING, {"q_bias": True}, "q_bias"),
    ],
)
def test_a_config_that_we_cant_honour_is_refused_by_name(sandbox, tmp_path, config, changes, named):
    folder = tiny.write_model(tmp_path / "m", **config)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    assert named in sandbox.colibrid("add", folder, code=1).stderr
