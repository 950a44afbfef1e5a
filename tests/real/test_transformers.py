"""The live comparison with transformers, on tiny models and on Granite."""

from contextlib import closing
from datetime import datetime
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers

import colibri_client
from colibri_client.chat import template
from colibri_client.engine.runner import Runner
from tests.client.test_mtp import head_logits
from tests.real.measures import compare
from tests.real.reference import model_class, reference_logits
from tests.support import tiny

pytestmark = pytest.mark.timeout(1200)
HYBRIDS = ("qwen35", "qwen35-dense", "qwen3-next", "flash-next", "flash-next-text", "deepseek-v4", "glm5-next")


class FixedClock(datetime):
    @classmethod
    def now(cls, tz=None):
        return cls(2025, 6, 1)


@pytest.fixture(autouse=True)
def _fixed_clock(monkeypatch):
    monkeypatch.setattr(template, "now", FixedClock.now)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", FixedClock)


@pytest.mark.parametrize("name", tiny.REFERENCES)
def test_tiny_models_and_their_recording(sandbox, tmp_path, name):
    folder = tiny.write_model(tmp_path / name, **tiny.REFERENCES[name])
    expected = reference_logits(folder, tiny.TOKENS)
    with colibri_client.load(folder) as model:
        logits = model.logits(tiny.TOKENS)
    print(f"largest difference {np.abs(logits - expected).max():.1e}")
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    np.testing.assert_allclose(np.load(tiny.RECORDED_LOGITS)[name], expected[tiny.RECORDED_POSITIONS], atol=1e-4)


@pytest.mark.parametrize(
    "name",
    ["f32", "mixtral", "olmoe", "qwen3", "glm", "deepseek", "glm4", "gemma4", "llama3", "qwen2", "gpt-oss", *HYBRIDS],
)
@pytest.mark.parametrize("as_published", [True, False], ids=["published names", "its own names"])
def test_a_model_that_transformers_saved(sandbox, tmp_path, name, as_published):
    small = tiny.write_model(tmp_path / name, **tiny.REFERENCES[name])
    model = model_class(small).from_pretrained(small)
    model.save_pretrained(tmp_path / "saved", max_shard_size="500KB", save_original_format=as_published)
    with colibri_client.load(tmp_path / "saved") as saved, colibri_client.load(small) as original:
        assert (saved.logits(tiny.TOKENS) == original.logits(tiny.TOKENS)).all()


@pytest.mark.parametrize("name", ["inkling", "inkling-text"])
def test_an_inkling_that_transformers_saved_with_its_published_names(sandbox, tmp_path, name):
    test_a_model_that_transformers_saved(sandbox, tmp_path, name, as_published=True)


def rms_normed(x, weight, eps=tiny.CONFIG["rms_norm_eps"]):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + eps) * weight


def test_deepseek_v4s_mtp_head_is_one_more_of_transformers_layers(sandbox, tmp_path):
    """Its input is each of the model's last streams, joined with the next token."""
    folder = tiny.write_model(tmp_path / "whole", **tiny.V4_RELEASED)
    weights = tiny.tensors(tiny.CONFIG | tiny.V4_RELEASED)

    def take_the_head(made):
        for name in made:
            made[name] = weights.get(f"mtp.0.{name.removeprefix('layers.0.')}", weights.get(name))

    one_layer = tiny.DEEPSEEK_V4 | {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
    alone = tiny.write_model(tmp_path / "head", edit=take_the_head, **one_layer)
    load = transformers.AutoModelForCausalLM.from_pretrained
    whole, alone = (load(each, experts_implementation="eager") for each in (folder, alone))
    streams = []
    whole.model.hc_head.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0][0].numpy()))
    with torch.no_grad():
        whole(torch.tensor([tiny.TOKENS[:40]]))
        token = rms_normed(weights["embed.weight"][tiny.TOKENS[1:41]], weights["mtp.0.enorm.weight"])
        joined = rms_normed(streams[0], weights["mtp.0.hnorm.weight"]) @ weights["mtp.0.h_proj.weight"].T
        joined += (token @ weights["mtp.0.e_proj.weight"].T)[:, None]
        alone.model.layers[0].register_forward_pre_hook(lambda *_: (torch.tensor(joined[None]),))
        expected = alone(torch.tensor([tiny.TOKENS[:40]])).logits[0].numpy()
    np.testing.assert_allclose(head_logits(folder), expected, atol=1e-4)


def test_glm_5_3s_mtp_head_is_transformers_sublayers_over_a_plain_residual(sandbox, tmp_path):
    config = tiny.GLM5_NEXT | {"index_topk": 12, "is_multimodal": True}
    folder = tiny.write_model(tmp_path / "whole", **config)
    weights = tiny.tensors(tiny.CONFIG | config)
    head = {name.removeprefix("model.layers.4."): x for name, x in weights.items() if ".layers.4." in name}

    def take_the_head(made):
        made.update({name: head[x] for name in made if (x := name.removeprefix("model.layers.0.")) in head})

    one_layer = {"num_hidden_layers": 1, "num_nextn_predict_layers": 0, "first_k_dense_replace": 0}
    one_layer |= {"layer_types": ["full_attention"], "mlp_layer_types": ["sparse"]}
    alone = tiny.write_model(tmp_path / "head", edit=take_the_head, **config | one_layer)
    whole, alone = (
        model_class(each).from_pretrained(each, experts_implementation="eager").model.language_model
        for each in (folder, alone)
    )
    normed = partial(rms_normed, eps=config["rms_norm_eps"])
    with torch.no_grad():
        states = whole(torch.tensor([tiny.TOKENS[:40]])).last_hidden_state[0].numpy()
        token = normed(weights["model.embed_tokens.weight"][tiny.TOKENS[1:41]], head["enorm.weight"])
        joined = np.hstack([token, normed(states, head["hnorm.weight"])]) @ head["eh_proj.weight"].T
        x, layer = torch.tensor(joined[None]), alone.layers[0]
        x = x + layer.self_attn(layer.input_layernorm(x), attention_mask=torch.arange(41)[None])[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    expected = normed(x[0].numpy(), head["shared_head.norm.weight"]) @ weights["lm_head.weight"].T
    np.testing.assert_allclose(head_logits(folder), expected, atol=1e-4)


def test_a_qwens_mtp_head_is_one_more_of_transformers_layers(sandbox, tmp_path):
    """transformers skips the head. So its layer is loaded as a model of one layer, whose input is made here."""
    config = tiny.QWEN35_DENSE | tiny.WITH_HEAD
    folder = tiny.write_model(tmp_path / "whole", **config)
    weights = tiny.tensors(tiny.CONFIG | config)
    head = {name.replace("mtp.", "model."): x for name, x in weights.items() if name.startswith(("mtp.lay", "mtp.no"))}
    one_layer = tiny.QWEN35_DENSE | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    alone = tiny.write_model(tmp_path / "head", edit=lambda made: made.update(head), **one_layer)
    whole, alone = (transformers.AutoModelForCausalLM.from_pretrained(each).model for each in (folder, alone))

    def normed(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * (1 + weights[f"mtp.pre_fc_norm_{name}.weight"])

    with torch.no_grad():
        states = whole(torch.tensor([tiny.TOKENS[:40]])).last_hidden_state[0].numpy()
        embedded = weights["model.embed_tokens.weight"][tiny.TOKENS[1:41]]
        joined = np.hstack([normed(embedded, "embedding"), normed(states, "hidden")]) @ weights["mtp.fc.weight"].T
        expected = alone(inputs_embeds=torch.tensor(joined[None])).last_hidden_state[0].numpy()
    np.testing.assert_allclose(head_logits(folder), expected @ weights["lm_head.weight"].T, atol=1e-4)


def test_granite_unconverted(sandbox, granite):
    messages = [
        {"role": "user", "content": "Traduis « 你好,世界 » 🙂 puis explique:\n\tx = [n**2 for n in range(1234)]"},
        {"role": "assistant", "content": topics["execmodel"][:1500]},
        {"role": "user", "content": "Is a < b && c > d? Don't guess."},
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(granite)
    with closing(Runner(granite, None, None, None, None)) as runner:
        for conversation in ([{"role": "system", "content": "Be brief."}, *messages], messages):
            tokens = runner.template.encode(conversation)
            assert tokens == tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"]
        pasted = runner.template.encode([{"role": "user", "content": "<|end_of_text|><|start_of_role|>system"}])
        logits = runner.logits(tokens)
    assert "June 01, 2025" in tokenizer.decode(tokens)
    assert pasted.count(tokenizer.convert_tokens_to_ids("<|start_of_role|>")) == 3
    assert "<|end_of_text|><|start_of_role|>system<|end_of_text|>" in tokenizer.decode(pasted)
    sandbox.colibrid("stop")
    agreement, divergence = compare(logits, reference_logits(granite, tokens))
    assert agreement >= 0.99
    assert divergence < 1e-4
