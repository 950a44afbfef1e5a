"""The files that ollama's converter writes, and the store that it keeps them in."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from colibrid.common.errors import ColibriError
from colibrid.formats import ollama_store
from colibrid.formats.gguf.header import read_header
from colibrid.formats.gguf.model import documents_of
from tests.gguf_models.test_families import MODELS, logits, without_groups
from tests.support import tiny
from tests.support.gguf_files import write_gguf


def as_ollama_has_them(tensors):
    for name in [name for name in tensors if name.endswith("ffn_down_exps.scale")]:
        tensors[name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")] = tensors.pop(name)
    towers = ("v.blk.0.attn_qkv.weight", "v.patch_embd.weight", "a.conv1d.0.weight", "mm.input_projection.weight")
    tensors |= dict.fromkeys(towers, np.ones((4, 3, 5, 5)))


LATENT_SIZES = {"key_length": 32, "value_length": 32, "key_length_mla": 72, "value_length_mla": 64, "head_count_kv": 4}
BLOBS = {
    "gemma4": (MODELS["gemma4"], {"gemma4.vision.block_count": 1}),
    "glm4moelite": (
        MODELS["deepseek"] | {"n_group": 1, "topk_group": 1, "rope_scaling": None},
        {f"glm4moelite.attention.{key}": size for key, size in LATENT_SIZES.items()} | without_groups("glm4moelite"),
    ),
    "qwen25vl": (MODELS["qwen2"], {"qwen25vl.rope.mrope_section": [2, 3, 3]}),
    "qwen3vl": (MODELS["qwen3-dense"], {}),
    "qwen3vlmoe": (
        tiny.REFERENCES["qwen3-unnormalised"],
        {"qwen3vlmoe.expert_feed_forward_length": None, "qwen3vlmoe.norm_top_k_prob": False},
    ),
}


@pytest.mark.slow_variants
@pytest.mark.parametrize("architecture", BLOBS)
def test_a_blob_computes_what_its_text_model_does(sandbox, tmp_path, architecture):
    config, metadata = BLOBS[architecture]
    folder = tiny.write_model(tmp_path / "checkpoint", **config)
    blob = write_gguf(folder, tmp_path / "m.gguf", metadata=metadata, edit=as_ollama_has_them, called=architecture)
    np.testing.assert_allclose(logits(blob), logits(folder), atol=1e-4)


def documents(tmp_path, name, **vocabulary):
    header = read_header(write_gguf(tiny.write_model(tmp_path / name, **MODELS[name]), tmp_path / f"{name}.gguf"))
    header.metadata.update({f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()})
    return documents_of([header])


def test_tokenizers_that_ollama_misnames_are_known(tmp_path):
    assert documents(tmp_path, "gemma4", model="llama", pre="gemma4") == documents(tmp_path, "gemma4", model="gemma4")
    tokens = [*map(str, range(128009)), "<|eot_id|>"]
    llama3 = documents(tmp_path, "llama", tokens=tokens, pre="llama-bpe")
    assert documents(tmp_path, "llama", tokens=tokens, pre="default") == llama3
    with pytest.raises(ColibriError, match="pre-tokenizer 'default'"):
        documents(tmp_path, "llama", pre="default")


def test_every_listed_end_token_ends_a_turn(tmp_path):
    settings = json.loads(documents(tmp_path, "qwen2", eos_token_ids=[tiny.ROLE, 9999])["generation_config.json"])
    assert settings["eos_token_id"] == [tiny.END, tiny.ROLE]


def put_blob(store, data):
    digest = hashlib.sha256(data).hexdigest()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / f"blobs/sha256-{digest}").write_bytes(data)
    return f"sha256:{digest}"


def manifest(store, *layers):
    listed = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": put_blob(store, x)} for kind, x in layers]
    return {"schemaVersion": 2, "layers": listed}


def put_name(store, place, contents):
    (store / place).parent.mkdir(parents=True, exist_ok=True)
    (store / place).write_text(json.dumps(contents))


@pytest.fixture
def stores(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "chosen"))
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setattr(ollama_store, "SERVICE_STORE", tmp_path / "service")
    return tmp_path / "chosen", tmp_path / ".ollama/models", tmp_path / "service"


def find(text):
    return ollama_store.find_model(ollama_store.parse_name(text), text).blob.read_bytes()


LIBRARY = "manifests/registry.ollama.ai/library"


def test_add_finds_a_blob_by_name_and_says_what_it_lacks(sandbox, tmp_path, stores):
    store = stores[0]
    parrot = tiny.write_parrot(tmp_path / "parrot", [*b"Hey", tiny.END])
    path = write_gguf(parrot, tmp_path / "m.gguf", Type.Q8_0, {"tokenizer.chat_template": None}, as_ollama_has_them)
    layers = ("model", path.read_bytes()), ("template", b"{{ .Prompt }}"), ("system", b"Be brief")
    put_name(store, f"{LIBRARY}/parrot/30b", manifest(store, *layers))
    added = sandbox.colibrid("add", "parrot:30b")
    assert added.stdout == "parrot:30b\n"
    assert "no Jinja chat template" in added.stderr
    assert "Not taken from ollama: its system message" in added.stderr
    (template := tmp_path / "chat_template.jinja").write_text(tiny.TEMPLATE)
    assert "Jinja" not in sandbox.colibrid("add", "parrot:30b", "--chat-template", template).stderr
    assert sandbox.client("run", "parrot:30b", "Hi").stdout == "Hey\n"
    assert "stay in" in sandbox.colibrid("rm", "parrot:30b").stderr
    assert "It has: parrot:30b" in sandbox.colibrid("add", "parrot", code=1).stderr
    assert sandbox.colibrid("add", "./parrot:30b", code=1).stderr.endswith("parrot:30b does not exist\n")


@pytest.mark.parametrize(
    ("text", "place", "short"),
    [
        ("qwen3", f"{LIBRARY}/qwen3/latest", "qwen3"),
        ("Qwen3:30B-q4_k_m", f"{LIBRARY}/qwen3/30b-q4_K_M", "qwen3:30b-q4_k_m"),
        ("qwen3:30b", "manifests-v2/ollama.com/library/qwen3/30b", "qwen3:30b"),
        ("ada/tuned:v1.5", "manifests/registry.ollama.ai/ada/tuned/v1.5", "tuned:v1.5"),
        ("huggingface.co/acme/A-GGUF:Q8_0", "manifests/hf.co/acme/A-GGUF/Q8_0", "a-gguf:q8_0"),
        ("example.test:5000/ada/tuned", "manifests/example.test:5000/ada/tuned/latest", "tuned"),
    ],
)
def test_each_form_of_name_is_found_in_the_first_store_that_has_it(stores, text, place, short):
    for store in reversed(stores):
        put_name(store, place, manifest(store, ("projector", b"eyes"), ("model", bytes(store))))
        assert find(text) == bytes(store)
    assert ollama_store.parse_name(text).short == short


def test_of_a_newer_list_of_manifests_the_gguf_is_taken(stores):
    store = stores[0]
    put_name(store, f"{LIBRARY}/m/latest", manifest(store, ("model", b"older")))
    child = put_blob(store, json.dumps(manifest(store, ("model", b"newer"))).encode())
    engines = [
        {"runner": "mlx", "digest": f"sha256:{'0' * 64}"},
        {"runner": "ggml", **manifest(store, ("model", b"ollama's own"))},
        {"runner": "llamacpp", "digest": child},
    ]
    for count, expected in ((3, b"newer"), (2, b"ollama's own")):
        put_name(store, "manifests-v2/ollama.com/library/m/latest", {"manifests": engines[:count]})
        assert find("m") == expected


def test_what_cannot_be_served_from_the_store_is_explained(stores):
    store = stores[0]
    with pytest.raises(ColibriError, match="set OLLAMA_MODELS"):
        find("m")
    model = {"mediaType": "application/vnd.ollama.image.model"}
    for contents, cause in (
        (manifest(store, ("tensor", b"1")), "is not a GGUF"),
        ({"layers": None}, "is not a GGUF"),
        (manifest(store, ("model", b"1"), ("adapter", b"2")), "has a LoRA adapter"),
        (manifest(store, ("model", b"1"), ("model", b"2")), "several blobs"),
        ({"layers": [model | {"digest": f"sha256:{'0' * 64}"}]}, "Run `ollama pull m`"),
        ({"layers": [model | {"digest": "../m"}]}, r"m/latest: .*digest"),
    ):
        put_name(store, f"{LIBRARY}/m/latest", contents)
        with pytest.raises(ColibriError, match=cause):
            find("m")


def test_a_store_that_cannot_be_read_is_named(stores):
    stores[2].symlink_to(stores[2])  # Permissions wouldn't stop root.
    with pytest.raises(ColibriError, match=r"can't be read: .*service: Too many levels"):
        find("m")
