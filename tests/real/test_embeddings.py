"""Real embedding and reranking models, through the server and the official SDKs, against sentence-transformers."""

from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import numpy as np
import ollama
import pytest
import sentence_transformers

from tests.embedding.helpers import in_order, loaded, results_of
from tests.real.reference import reference_embeddings, reference_scores
from tests.support import encoders
from tests.support.api import Server

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How fast do a hummingbird's wings beat?"
TEXTS = [
    "A hummingbird beats its wings some fifty times a second.",
    "Ça coûte 12,50 € — 日本語のテキスト 🙂, Привет!",
    "  padded,\twith [SEP] and\r\nline ends \n",
    "",
    *(topics[name][:length] for name, length in [("assert", 200), ("execmodel", 700), ("lambda", 400)]),
]
LONG = topics["types"] * 3
TOLERANCE = {"rtol": 0, "atol": 1e-4}


def download(name):
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"]))


def register(sandbox, name, command):
    return sandbox.colibrid(command, download(name) if command == "add" else name).stdout.strip()


@pytest.mark.parametrize("command", ["add", "pull"])
def test_minilm_embeds_as_sentence_transformers_does(sandbox, command):
    name = register(sandbox, MINILM, command)
    expected = reference_embeddings(download(MINILM), [*TEXTS, LONG])
    with closing(Server(sandbox)) as server, ollama.Client(server.url, trust_env=False) as client:
        from_openai = [each.embedding for each in server.openai.embeddings.create(model=name, input=TEXTS).data]
        from_ollama = client.embed(name, [*TEXTS, LONG]).embeddings
    np.testing.assert_allclose(from_openai, expected[:-1], **TOLERANCE)
    np.testing.assert_allclose(from_ollama, expected, **TOLERANCE)


@pytest.mark.parametrize("command", ["add", "pull"])
def test_ms_marco_scores_as_sentence_transformers_does(sandbox, command):
    body = {"model": register(sandbox, MS_MARCO, command), "query": QUERY, "documents": [*TEXTS, LONG]}
    with closing(Server(sandbox)) as server:
        results = server.http.post("/v1/rerank", json=body | {"truncate": True}).json()["results"]
    assert results[0]["index"] == 0
    expected = reference_scores(download(MS_MARCO), QUERY, body["documents"])
    np.testing.assert_allclose(in_order(results), expected, **TOLERANCE)


def test_minilm_stays_near_at_int8(sandbox):
    with loaded(sandbox.colibrid("pull", MINILM, "--quant=int8").stdout.strip()) as runner:
        cosines = (results_of(runner, TEXTS) * reference_embeddings(download(MINILM), TEXTS)).sum(axis=1)
    assert cosines.min() > 0.995


@pytest.mark.parametrize("name", encoders.EMBEDDERS | encoders.RERANKERS)
def test_a_tiny_models_recorded_results_are_the_references(tmp_path, name):
    if name in encoders.EMBEDDERS:
        expected = reference_embeddings(encoders.EMBEDDERS[name](tmp_path), encoders.TEXTS)
    else:
        expected = reference_scores(encoders.RERANKERS[name](tmp_path), encoders.QUERY, encoders.TEXTS)
    np.testing.assert_allclose(np.load(encoders.RECORDED)[name], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["every-mode", "prompted", "qwen3", "logits"])
def test_what_todays_sentence_transformers_saves_gives_the_same(sandbox, tmp_path, name):
    folder = (encoders.EMBEDDERS | encoders.RERANKERS)[name](tmp_path / "old")
    kind = sentence_transformers.CrossEncoder if name == "logits" else sentence_transformers.SentenceTransformer
    kind(str(folder), device="cpu").save(str(saved := tmp_path / "new"))
    with loaded(saved) as runner:
        np.testing.assert_allclose(results_of(runner), np.load(encoders.RECORDED)[name], **TOLERANCE)
