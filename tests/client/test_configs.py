"""Configs as older and current transformers write them, and the options that we refuse."""

import json
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_client.models.common.config import MixtureConfig, RopeConfig
from colibrid.common.discovery import modules_in
from colibrid.common.errors import ColibriError
from colibrid.formats.expert_layout import expert_layout_of
from colibrid.formats.families import FAMILIES
from colibrid.formats.families.common.options import ROPE_KEYS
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
        ("llama", {"attention_bias": True}, "attention_bias to true"),
        ("llama", {"mlp_bias": True}, "mlp_bias to true"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, 'rope_type to "dynamic"'),
        ("llama3", {"original_max_position_embeddings": 64}, "original_max_position_embeddings"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3-dense", {"attention_bias": True}, "attention_bias to true"),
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
        ("f32", {"is_causal": False}, "is_causal to false"),
        ("f32", {"sliding_window": 16}, "sliding_window"),
        ("deepseek", {"attention_chunk_size": 16}, "attention_chunk_size"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, 'layer_types to "sliding_attention"'),
        ("mixtral-window", {"layer_types": ["full_attention", "sliding_attention"]}, 'layer_types to "full_attention"'),
        ("glm", {"layer_types": ["full_attention"] * 4}, "layer_types"),
        ("olmoe", {"per_layer_config": {"1": {"num_experts_per_tok": 1}}}, "num_experts_per_tok in per_layer_config"),
        ("gemma4", {"per_layer_config": {"0": {"sliding_window": 5}}}, "sliding_window in per_layer_config"),
        ("qwen3-yarn", {"original_max_position_embeddings": 64}, "original_max_position_embeddings"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "gives RoPE full_attention"),
        ("gemma4", {"rope_scaling": {"full_attention": {"rope_theta": 9.0}}}, "rope_scaling"),
        ("gemma4", {"rope_theta": 9.0, "rope_parameters": {"full_attention": {}}}, "rope_theta"),
        ("gemma4", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("f32", {"text_config": {"num_hidden_layers": 1}}, "text_config"),
        ("glm4", {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}}, "weight_block_size"),
        ("glm4", {"quantization_config": {"quant_method": "fp8", "expert_dtype": "int4"}}, "expert_dtype"),
    ],
)
def test_an_option_that_we_lack_is_refused_from_the_config_alone(name, changes, named):
    with pytest.raises(ColibriError, match=named):
        expert_layout_of(config_of(name, **changes), "config.json")


@pytest.mark.parametrize("where", ["outside", "inside"])
@pytest.mark.parametrize("changes", [{"is_causal": False}, {"quantization_config": {"quant_method": "gptq"}}])
def test_a_multimodal_config_is_checked_at_both_levels(changes, where):
    whole = {"model_type": "gemma4", "text_config": config_of("gemma4")}
    expert_layout_of(whole, "config.json")
    (whole if where == "outside" else whole["text_config"]).update(changes)
    with pytest.raises(ColibriError, match="not supported"):
        expert_layout_of(whole, "config.json")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {"sliding_window": 32768, "use_sliding_window": False, "layer_types": ["full_attention"] * 2}),
        ("qwen3-yarn", {"original_max_position_embeddings": 128, "max_window_layers": 48, "attention_dropout": 0.1}),
        ("llama", {"pretraining_tp": 1, "rope_interleaved": False, "mlp_bias": False, "rope_scaling": None}),
        ("qwen2", {"sliding_window": 32768, "use_sliding_window": False, "max_window_layers": 21, "use_mrope": False}),
        ("mixtral", {"sliding_window": None, "router_jitter_noise": 0.01, "is_causal": True, "per_layer_config": {}}),
        ("deepseek", {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}}),
        ("glm", {"layer_types": ["deepseek_sparse_attention"] * 4, "moe_router_dtype": "float32", "ep_size": 1}),
    ],
)
def test_what_published_configs_say_and_changes_no_answer_is_accepted(name, changes):
    assert expert_layout_of(config_of(name) | changes, "config.json") == expert_layout_of(
        config_of(name), "config.json"
    )


KEYS = st.sampled_from([*FAMILIES["gemma4"].supported, *ROPE_KEYS, "rope_parameters", "rope_scaling", "layer_types"])
KEYS |= st.sampled_from(["per_layer_config", "quantization_config", "quant_method", "text_config"])
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 0.5, "fp8", "yarn"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@given(name=st.sampled_from(["qwen3", "mixtral", "glm", "gemma4"]), changes=st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_value_is_accepted_or_refused_by_name(name, changes):
    config = {key: value for key, value in (tiny.CONFIG | tiny.REFERENCES[name]).items() if key != "dtype"}
    with suppress(ColibriError):
        assert expert_layout_of(config | changes, "config.json") == expert_layout_of(config, "config.json")


def test_an_empty_rope_scaling_hides_no_yarn():
    yarn = config_of("qwen3-yarn")
    moved = yarn | {"rope_scaling": {}, "rope_parameters": yarn["rope_scaling"]}
    assert msgspec.convert(moved, MixtureConfig).rope() == msgspec.convert(yarn, MixtureConfig).rope()


@pytest.mark.parametrize("scaling", [{"type": "linear"}, {"type": "llama3", "factor": 8.0}])
def test_rope_scaling_that_lacks_a_parameter_is_refused(scaling):
    with pytest.raises(ColibriError, match="RoPE needs a factor"):
        msgspec.convert(config_of("llama", rope_scaling=scaling), RopeConfig).rope()


def test_a_familys_file_is_found_by_name_and_its_import_error_is_not_hidden(tmp_path, monkeypatch):
    for package, source in {"sound_families": "FAMILY = 7", "broken_families": "import no_such_module"}.items():
        (tmp_path / package / "common").mkdir(parents=True)
        for name, text in {"__init__.py": "", "common/__init__.py": "", "new.py": source}.items():
            (tmp_path / package / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    assert {name: module.FAMILY for name, module in modules_in("sound_families").items()} == {"new": 7}
    with pytest.raises(ImportError, match="no_such_module"):
        modules_in("broken_families")


def test_a_quantisation_that_we_lack_is_refused_before_any_download(sandbox, hub, tmp_path):
    packing = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    folder = tiny.write_model(tmp_path / "hub/acme/GLM-FP8", **tiny.REFERENCES["glm4"], quantization_config=packing)
    for arguments in (("add", folder), ("pull", folder), ("pull", "acme/GLM-FP8")):
        cause, advice = sandbox.colibrid(*arguments, code=1).stderr.split("which is not supported. ")
        assert ("compressed-tensors" in cause, "BF16" in advice, "FP8" in advice) == (True, True, False)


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
