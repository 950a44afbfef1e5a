"""A GGUF of each family computes what its checkpoint does, and those are held to transformers."""

import json

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import colibri_client
from colibrid.common.errors import ColibriError
from colibrid.formats.gguf.reading import read_gguf, read_gguf_documents
from tests.support import tiny
from tests.support.gguf_files import write_gguf

# Only what a GGUF can say. It has one mscale, and Qwen3 always renormalises.
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
DENSE = ("llama", "llama3", "llama-linear", "qwen2", "qwen3-dense")
MODELS = {
    name: tiny.REFERENCES[name]
    for name in (
        "f32",
        "mixtral",
        "olmoe",
        "qwen3",
        "glm4",
        "glm",
        "glm-odd",
        "gemma4",
        "deepseek-v32",
        "minimax",
        *DENSE,
    )
} | {
    "qwen3-yarn": tiny.REFERENCES["qwen3"] | {"rope_scaling": YARN},
    "deepseek": tiny.REFERENCES["deepseek"] | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "gpt-oss": tiny.GPT_OSS | {"swiglu_limit": 7.0},
    "qwen35": tiny.QWEN35 | tiny.WITH_HEAD,
    "qwen35-dense": tiny.QWEN35_DENSE | tiny.WITH_HEAD,
    "qwen3-next": tiny.QWEN3_NEXT | tiny.WITH_HEAD,
    "flash-next": tiny.FLASH_NEXT | tiny.WITH_HEAD,
    "deepseek-v4": tiny.V4_RELEASED,
    "glm5-next": tiny.GLM5_NEXT,
    "inkling": tiny.INKLING,
}


def logits(model, **options):
    with colibri_client.load(model, **options) as loaded:
        return loaded.logits(tiny.TOKENS)


@pytest.mark.slow_variants
@pytest.mark.parametrize("name", MODELS)
def test_it_matches_its_checkpoint_in_any_chunks(sandbox, tmp_path, name):
    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS[name])
    path = write_gguf(folder, tmp_path / "модели 1/m.gguf", tensors_per_file=20 * (name == "glm"))
    found = logits(path)
    np.testing.assert_allclose(found, logits(folder), atol=1e-4)
    assert found.tobytes() == logits(path, prefill_chunk=1, threads=1).tobytes()
    assert not sandbox.model_status("m")["warnings"]


def test_glm_5_3_by_the_name_that_forks_gave_it(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS["glm5-next"])
    np.testing.assert_allclose(
        logits(write_gguf(folder, tmp_path / "m.gguf", called="glm5next")), logits(folder), atol=1e-4
    )


def test_an_older_file_keeps_its_latent_matrix_whole(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS["deepseek"])
    sizes = {"key_length": 32, "value_length": 32, "key_length_mla": None, "value_length_mla": None}
    metadata = {f"deepseek2.attention.{key}": size for key, size in sizes.items()}
    path = write_gguf(folder, tmp_path / "m.gguf", metadata=metadata, is_latent_split=False)
    np.testing.assert_allclose(logits(path), logits(folder), atol=1e-4)


def _joined(tensors):
    for layer in (0, 1):
        for both, parts in {
            "attn_qkv_gate": ("attn_qkv", "attn_gate"),
            "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        }.items():
            tensors[f"blk.{layer}.{both}.weight"] = np.vstack([tensors.pop(f"blk.{layer}.{x}.weight") for x in parts])
    tensors["blk.2.attn_qkv.weight"] = np.vstack([tensors.pop(f"blk.2.attn_{x}.weight") for x in "qkv"])


def _as_ollama_has_it(tensors):
    for layer in (0, 1):
        tensors[f"blk.{layer}.ssm_dt"] = tensors.pop(f"blk.{layer}.ssm_dt.bias")
    tensors["mtp.fc.weight"] = tensors["v.patch_embed.weight"] = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("edit", "metadata"),
    [(_joined, {"full_attention_interval": 3}), (_as_ollama_has_it, {"attention.head_count_kv": [0, 0, 1]})],
)
def test_the_other_forms_of_a_qwen35_file(sandbox, tmp_path, edit, metadata):
    folder = tiny.write_model(tmp_path / "checkpoint", **tiny.QWEN35_DENSE)
    metadata = {f"qwen35.{key}": value for key, value in (metadata | {"attention.recurrent_layers": None}).items()}
    path = write_gguf(folder, tmp_path / "m.gguf", metadata=metadata, edit=edit)
    np.testing.assert_allclose(logits(path), logits(folder), atol=1e-4)


def test_a_llama_file_that_states_no_experts_is_dense(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS["llama"])
    path = write_gguf(folder, tmp_path / "m.gguf", Type.Q8_0, {"llama.expert_count": 0, "llama.expert_used_count": 0})
    assert np.median(np.abs(logits(path) - logits(folder))) < 0.05
    assert (sandbox.model_status("m")["family"], sandbox.model_status("m")["quant"]) == ("llama", "Q8_0")


@pytest.mark.parametrize(
    ("name", "metadata", "named"),
    [
        ("qwen2", {"qwen2.expert_count": 4}, "qwen2 model with experts"),
        ("mixtral", {"llama.expert_count": 0}, "has the tensor blk.0.ffn_"),
        ("llama", {"llama.rope.scaling.type": "longrope"}, "longrope"),
        ("llama", {"llama.rope.dimension_count": 12}, "dimension_count"),
    ],
)
def test_a_file_that_is_not_the_dense_family_is_refused(tmp_path, name, metadata, named):
    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS[name])
    with pytest.raises(ColibriError, match=named):
        read_gguf(write_gguf(folder, tmp_path / "m.gguf", metadata=metadata))


def without_groups(architecture):
    return dict.fromkeys((f"{architecture}.expert_group_count", f"{architecture}.expert_group_used_count"))


def test_an_older_deepseek_v3_routes_with_its_groups(sandbox, tmp_path):
    v3 = {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "num_hidden_layers": 2}
    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS["deepseek"] | v3)
    older = write_gguf(folder, tmp_path / "m.gguf", metadata=without_groups("deepseek2"))
    assert logits(older).tobytes() == logits(write_gguf(folder, tmp_path / "newer.gguf")).tobytes()
    assert not sandbox.model_status("m")["warnings"]


@pytest.mark.parametrize(
    ("name", "experts", "metadata"),
    [("deepseek", 384, without_groups("deepseek2")), ("deepseek", 256, {}), ("glm", 256, without_groups("glm-dsa"))],
    ids=["as Kimi K2", "one group is stated", "as GLM-5"],
)
def test_other_models_get_no_groups(tmp_path, name, experts, metadata):
    changes = {"n_routed_experts": experts, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 2}
    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS[name] | changes)
    manifest = read_gguf(write_gguf(folder, tmp_path / "m.gguf", metadata=metadata))
    config = json.loads(read_gguf_documents(manifest)["config.json"])
    assert (config["n_group"], config["topk_group"]) == (1, 1)


def test_an_older_mixtral_has_a_tensor_for_each_expert(sandbox, tmp_path):
    def unstack(tensors):
        for name in [name for name in tensors if "_exps" in name]:
            tensors |= {name.replace("_exps", f".{index}"): each for index, each in enumerate(tensors.pop(name))}

    def written(name, change=lambda _: None):
        return write_gguf(folder, tmp_path / name, Type.Q4_0, edit=lambda tensors: (unstack(tensors), change(tensors)))

    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS["mixtral"])
    stacked = write_gguf(folder, tmp_path / "stacked.gguf", Type.Q4_0)
    assert logits(written("older.gguf")).tobytes() == logits(stacked).tobytes()
    with pytest.raises(ColibriError, match=r"has no blk\.1\.ffn_up\.0\.weight"):
        read_gguf(written("short.gguf", lambda tensors: tensors.pop("blk.1.ffn_up.0.weight")))
    with pytest.raises(ColibriError, match="than its 8 experts need"):
        read_gguf(written("long.gguf", lambda tensors: tensors.update({"blk.1.ffn_up.8.weight": np.ones((96, 64))})))


@pytest.mark.parametrize("encoding", [Type.Q8_0, Type.F16, Type.BF16])
def test_a_rounded_glm_stays_near_and_drafts_with_its_head(sandbox, tmp_path, encoding):
    folder = tiny.write_model(
        tmp_path / "checkpoint", **tiny.GLM | {"qk_nope_head_dim": 32, "moe_intermediate_size": 64}
    )
    path = write_gguf(folder, tmp_path / "m.gguf", encoding)
    assert np.median(np.abs(logits(path) - logits(folder))[:40]) < 0.05
    plain, drafted = (
        sandbox.answer(path, "Hi", "--seed=1", "--max-tokens=20", "--ignore-eos", f"--draft={n}") for n in (0, 2)
    )
    assert (drafted["token_ids"], drafted["drafted_tokens"] > 10) == (plain["token_ids"], True)
