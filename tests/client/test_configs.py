"""Configs as older and current transformers write them, and the options that we refuse."""

import json

import numpy as np
import pytest

from colibrid.errors import ColibriError
from colibrid.formats.grid import grid_of
from tests.client.test_logits import logits_of
from tests.support import tiny


def config_of(name, **changes):
    options = {key: value for key, value in tiny.REFERENCES[name].items() if key not in ("dtype", "shards")}
    return json.loads(tiny.documents(**options | changes)["config.json"])


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("f32", {"attention_bias": True}, "attention_bias to true"),
        ("f32", {"hidden_act": "gelu"}, 'hidden_act to "gelu"'),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"rope_scaling": {"type": "linear"}}, 'rope_type to "linear"'),
        ("mixtral", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("deepseek", {"swiglu_limit": 7.0}, "swiglu_limit"),
        ("deepseek", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("deepseek", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek", {"topk_method": "greedy"}, "topk_method"),
        ("deepseek", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("glm", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("glm", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ("glm", {"first_k_dense_replace": 4}, "no layer with experts"),
        ("glm4", {"quantization_config": {"quant_method": "awq"}}, 'quantised with "awq"'),
        ("gemma4", {"enable_moe_block": None}, "enable_moe_block to false"),
        ("gemma4", {"hidden_size_per_layer_input": None}, "hidden_size_per_layer_input"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, 'rope_type to "yarn"'),
    ],
)
def test_an_option_that_we_lack_is_refused_from_the_config_alone(name, changes, named):
    with pytest.raises(ColibriError, match=named):
        grid_of(config_of(name, **changes), "config.json")


@pytest.mark.parametrize(
    "schedule",
    [{"index_topk_pattern": "FSFS"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}],
    ids=["pattern", "period"],
)
def test_glms_indexer_layers_may_be_given_as_a_schedule(sandbox, tmp_path, schedule):
    folder = tiny.write_model(tmp_path / "m", **tiny.GLM)
    (folder / "config.json").write_text(json.dumps(config_of("glm", indexer_types=None, head_dim=192, **schedule)))
    recorded = np.load(tiny.RECORDED_LOGITS)["glm"]
    np.testing.assert_allclose(logits_of(folder)[tiny.RECORDED_POSITIONS], recorded, atol=1e-4)


def test_gemmas_text_model_is_found_inside_the_multimodal_one(sandbox, tmp_path):
    def nest(weights):
        for name in list(weights):
            weights[name.replace("model.", "model.language_model.")] = weights.pop(name)
        weights["model.vision_tower.positions"] = np.zeros(3, np.int64)

    folder = tiny.write_model(tmp_path / "m", edit=nest, **tiny.GEMMA)
    overrides = {"2": {"head_dim": 32, "num_key_value_heads": 1}}
    text = config_of("gemma4", global_head_dim=None, num_global_key_value_heads=None, per_layer_config=overrides)
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    recorded = np.load(tiny.RECORDED_LOGITS)["gemma4"]
    np.testing.assert_allclose(logits_of(folder)[tiny.RECORDED_POSITIONS], recorded, atol=1e-4)
