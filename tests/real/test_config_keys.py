"""Every key of config.json that transformers reads is one that we read, check, or know to change no answer."""

import dataclasses
import inspect
import json
import re

import pytest
import torch
import transformers
from transformers import modeling_rope_utils

from colibri_client import models
from colibrid.formats.expert_layout import expert_layout_of
from colibrid.formats.families import FAMILIES
from colibrid.formats.families.common.options import ROPE_KEYS
from colibrid.formats.quantisation_config import FP8_OPTIONS
from tests.support import encoders, tiny
from tests.support.shapes import HYBRID, SIGMOID

# Those that formats/options.py and formats/expert_layout.py check or read in code of their own.
CHECKED = {"model_type", "quantization_config", "layer_types", "per_layer_config", "original_max_position_embeddings"}
READ_BY_THE_DAEMON = {
    "qwen3_moe": {"decoder_sparse_step", "mlp_only_layers"},
    "qwen3_next": {"decoder_sparse_step", "mlp_only_layers"},
    **{name: {"mlp_layer_types"} for name in ("deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "glm5_next_text")},
    "gemma4_text": {"rope_theta"},
}
NO_EFFECT = {
    "only training reads them": (
        "attention_dropout gradient_checkpointing initializer_range router_aux_loss_coef router_jitter_noise"
    ),
    "they choose what is returned": "output_attentions output_hidden_states output_router_logits return_dict",
    "they choose how the same thing is computed": (
        "attn_implementation chunk_size_feed_forward dtype experts_implementation fusion_config "
        "pretraining_tp torch_dtype use_cache"
    ),
    "they are for classifiers": "id2label label2id num_labels problem_type",
    "they are for images": "vision_aspect_ratio vision_feature_layer vision_feature_select_strategy",
    "it is only validated": "num_heads",
    "they describe the file": "architectures auto_map name_or_path transformers_version",
    "they are for generation, where the tokenizer is read": "bos_token_id eos_token_id pad_token_id",
    "drafts change no answer": "mtp_num_hidden_layers num_mtp_layers num_nextn_predict_layers mtp_layer_types",
}
NO_EFFECT_IN = {
    "qwen3_moe": {"sliding_window"},  # without use_sliding_window
    # The first two need use_sliding_window, and the last is only validated.
    "qwen2": {"sliding_window", "max_window_layers", "mlp_layer_types"},
    "qwen3": {"sliding_window", "max_window_layers", "mlp_layer_types"},
    # The first is only validated, and the second sizes transformers' own cache.
    **{name: {"mlp_layer_types", "number_of_conv_states"} for name in HYBRID},
    # These others make the hash's constants and the table's shape, which a checkpoint holds.
    "qwen4_exp_text": {
        *("mlp_layer_types", "number_of_conv_states", "seed", "split_ngram_parts"),
        *("ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by"),
    },
    "bert": {
        *("attention_probs_dropout_prob", "hidden_dropout_prob", "classifier_dropout"),  # for training
        *("tie_word_embeddings", "output_cross_attentions"),  # for parts that we don't run
        *("head_dim", "partial_rotary_factor", "rope_parameters", "rope_scaling", "rope_theta"),  # only validated
    },
    "deepseek_v4": {"expert_dtype"},  # each matrix is known by its own tensors
    "inkling2_loop_text": {"mlp_layer_types", "rope_parameters", "rope_scaling", "rope_theta"},  # only validated
    "gpt_oss": {"mlp_layer_types"},  # only validated
    **{name: {"qk_head_dim"} for name in SIGMOID},  # the sum of two others
    "glm5_next_text": {"qk_head_dim", "number_of_conv_states"},
    "gemma4_text": {"vocab_size_per_layer_input", "mlp_layer_types"},  # with no per-layer inputs; only validated
}
TINY = {
    config.get("model_type", "granitemoe"): config
    for config in reversed(tiny.REFERENCES.values())
    if "is_multimodal" not in config
} | {"glm5_next_text": tiny.GLM5_NEXT}
DECODERS = sorted(name for name, family in FAMILIES.items() if not (family.is_multimodal or family.is_encoder))
DECODERS.remove("kimi_k2")  # transformers knows it only as DeepSeek V3


def accounted_for(name):
    family = FAMILIES[name]
    module = inspect.getmodule(models.BUILDERS[name])
    read = {*module.Config.__struct_fields__, *getattr(module, "Schedule", module.Config).__struct_fields__}
    tables = (family.defaults, family.supported, family.supported_outside_rope)
    harmless = " ".join(NO_EFFECT.values()).split()
    return set().union(read, *tables, CHECKED, READ_BY_THE_DAEMON.get(name, ()), harmless, NO_EFFECT_IN.get(name, ()))


def declared_by(kind):
    """Its fields, their other names, and the keys that it takes from among the unknown ones."""
    classes = [each for each in kind.__mro__ if each.__module__.startswith("transformers.")]
    methods = [vars(each).get(name) for each in classes for name in ("__post_init__", "convert_rope_params_to_dict")]
    source = "".join(inspect.getsource(method) for method in methods if method)
    taken = re.findall(r'kwargs\.(?:get|pop|setdefault)\(\s*"(\w+)"', source)
    return {
        *(field.name for field in dataclasses.fields(kind)),
        *kind.attribute_map,
        *kind.attribute_map.values(),
        *taken,
    }


def asked_of(kind, folder, monkeypatch, model_kind=transformers.AutoModelForCausalLM):
    """What loading and running a model asks of its config. That includes keys that no config declares."""
    asked, find = set(), kind.__getattribute__
    monkeypatch.setattr(kind, "__getattribute__", lambda config, key: asked.add(key) or find(config, key))
    model = model_kind.from_pretrained(folder, experts_implementation="eager")
    with torch.no_grad():
        model(torch.tensor([tiny.TOKENS[:8]]), use_cache=True)
    monkeypatch.undo()
    return {key for key in asked if not hasattr(kind, key)}  # not its methods and tables


@pytest.mark.parametrize("name", DECODERS)
def test_a_familys_keys(tmp_path, monkeypatch, name):
    kind, folder = transformers.CONFIG_MAPPING[name], tiny.write_model(tmp_path, **TINY[name])
    # The tiny configs all carry Granite's keys, and transformers copies whatever a config has.
    config = json.loads((folder / "config.json").read_text())
    strays = tiny.CONFIG.keys() - declared_by(kind) - {"model_type"}
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - strays}))
    model_kind = transformers.AutoModel if name == "glm5_next_text" else transformers.AutoModelForCausalLM
    asked = asked_of(kind, folder, monkeypatch, model_kind)
    keys = {key for key in declared_by(kind) | asked if not key.startswith("_")}
    assert {"is_causal", "hidden_size", "rope_scaling"} <= keys
    unknown = sorted(keys - accounted_for(name))
    assert not unknown, f"implement or refuse these, or list them as having no effect: {unknown}"


def test_berts_keys(tmp_path, monkeypatch):
    kind, folder = transformers.BertConfig, encoders.write_bert(tmp_path, **encoders.RERANKER, vocab_size=259)
    asked = asked_of(kind, folder, monkeypatch, transformers.AutoModelForSequenceClassification)
    keys = {key for key in declared_by(kind) | asked if not key.startswith("_")}
    assert {"is_decoder", "hidden_act"} <= keys
    unknown = sorted(keys - accounted_for("bert"))
    assert not unknown, f"implement or refuse these, or list them as having no effect: {unknown}"
    assert expert_layout_of(json.loads(kind.from_pretrained(folder).to_json_string(use_diff=False)), "bert").depth == 2


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.is_multimodal])
def test_the_keys_around_a_text_model(name):
    keys = declared_by(transformers.CONFIG_MAPPING[name]) - declared_by(transformers.CONFIG_MAPPING[f"{name}_text"])
    for_other_inputs = re.compile(r"(vision|audio)_config|(image|video|audio|vision|[be]o[ia])\w*_token_(id|index)")
    assert {key for key in keys if not for_other_inputs.fullmatch(key)} == {"text_config"}


@pytest.mark.parametrize("kind", ["yarn", "proportional", "linear", "llama3"])
def test_ropes_keys(kind):
    source = inspect.getsource(inspect.unwrap(modeling_rope_utils.ROPE_INIT_FUNCTIONS[kind]))
    keys = set(re.findall(r'rope_parameters(?:_dict)?(?:\[|\.get\()"(\w+)"', source))
    assert {"rope_theta", "factor"} <= keys <= set(ROPE_KEYS)


def test_fp8s_keys():
    keys = inspect.signature(transformers.FineGrainedFP8Config).parameters.keys() - FP8_OPTIONS.keys()
    # We go by each tensor's own type, and always compute with the values that it stands for. Activations are
    # never rounded to FP8.
    assert keys == {"activation_scheme", "modules_to_convert", "modules_to_not_convert", "dequantize", "kwargs"}


@pytest.mark.parametrize("name", DECODERS)
def test_a_config_that_spells_out_every_default_is_accepted(tmp_path, name):
    folder = tiny.write_model(tmp_path, **TINY[name])
    spelled_out = json.loads(transformers.AutoConfig.from_pretrained(folder).to_json_string(use_diff=False))
    assert expert_layout_of(spelled_out, name) == expert_layout_of(
        json.loads((folder / "config.json").read_text()), name
    )
