"""The official SDKs against the routes."""

import base64
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import ollama
import openai
import pytest

from colibri_client.api.ollama.keep_alive import keep_alive_seconds
from colibrid.common.errors import ColibriError
from tests.embedding.helpers import in_order
from tests.kernels.helpers import same_bits
from tests.support import encoders
from tests.support.api import Server
from tests.support.encoders import CLS, QUERY, SEP, TEXTS, VOCABULARY
from tests.support.sandbox import wait_until

EXPECTED = np.load(encoders.RECORDED)
LETTERS = "a b c d e f g h i j " * 40  # a token each, and more than any of the BERTs takes
LIMIT = 300


@pytest.fixture(scope="module")
def server(daemon, tmp_path_factory, small):
    folder = tmp_path_factory.mktemp("models")
    writers = encoders.EMBEDDERS | encoders.RERANKERS
    for name in ("mean", "original", "qwen3", "sigmoid"):
        daemon.colibrid("add", writers[name](folder / name))
    with closing(Server(daemon, small, "--parallel=2", "--queue=2")) as server:
        yield server


@pytest.fixture
def client(server):
    with ollama.Client(server.url, trust_env=False) as client:
        yield client


def embeddings(server, texts, model="mean", **options):
    response = server.openai.embeddings.create(model=model, input=texts, **options)
    assert [each.index for each in response.data] == list(range(len(response.data)))
    return np.array([each.embedding for each in response.data], np.float32)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def rerank(server, **body):
    return server.http.post("/v1/rerank", json={"query": QUERY, "documents": TEXTS} | body)


@pytest.mark.parametrize("model", ["mean", "original", "qwen3"])
def test_openais_sdk_gets_the_models_embeddings_in_each_format(server, model):
    default = embeddings(server, TEXTS, model)  # The SDK asks for base64, and decodes it.
    np.testing.assert_allclose(default, EXPECTED[model], atol=1e-5)
    assert same_bits(embeddings(server, TEXTS, model, encoding_format="float"), default)
    [one] = server.openai.embeddings.create(model=model, input=TEXTS[0], encoding_format="base64").data
    assert base64.b64decode(one.embedding) == default[0].tobytes()


def test_tokens_are_taken_as_they_are_and_counted(server):
    tokens = [CLS, VOCABULARY.index("h"), VOCABULARY.index("##i"), SEP]
    expected = embeddings(server, "Hi")
    assert same_bits(embeddings(server, tokens), expected)
    assert same_bits(embeddings(server, [[CLS], tokens])[1:], expected)
    before = server.metric("colibri_prompt_tokens_total", model="mean")
    response = server.openai.embeddings.create(model="mean", input=["Hi", "a"], user="someone")
    assert (response.model, response.usage.prompt_tokens, response.usage.total_tokens) == ("mean", 7, 7)
    assert server.metric("colibri_prompt_tokens_total", model="mean") == before + 7


def test_fewer_dimensions_are_normalised_again_if_the_model_normalises(server):
    np.testing.assert_allclose(embeddings(server, TEXTS, dimensions=9), unit(EXPECTED["mean"][:, :9]), atol=1e-5)
    plain = embeddings(server, TEXTS, "original", dimensions=9)
    np.testing.assert_allclose(plain, EXPECTED["original"][:, :9], atol=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": []}, "empty list"),
        ({"input": [[]]}, "input 0 is empty"),
        ({"input": ["a", 1]}, "mixes"),
        ({"input": [1.5]}, "input[0]"),
        ({"input": [[CLS, 10**30]]}, "outside the model's vocabulary"),
        ({"input": [-1]}, "own tokenizer"),
        ({"input": [CLS] * (LIMIT + 1)}, "has 301 tokens"),
        ({"input": ["a"] * 32769}, "the limit is 32768"),
        ({"input": " " * 2**20}, "nearly all white space"),
        ({"input": None}, "missing required field `input`"),
        ({"dimensions": 43}, "have 42"),
        ({"dimensions": 0}, "dimensions"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"input_type": "query"}, "input_type is not supported"),
        ({"truncate": True}, "truncate is not supported"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens is not supported"),
        ({"model": "small"}, "small is a model that generates text"),
        ({"model": "sigmoid"}, "sigmoid is a reranking model"),
    ],
)
def test_a_bad_request_says_why(server, body, message):
    response = server.http.post("/v1/embeddings", json={"model": "mean", "input": "a"} | body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_openais_route_refuses_a_long_input(server):
    assert embeddings(server, LETTERS[: 2 * (LIMIT - 2)]).shape == (1, 42)
    for text, amount in [(LETTERS[: 2 * (LIMIT - 1)], "301"), (LETTERS * 10_000, "over 300")]:
        with pytest.raises(openai.BadRequestError, match=f"input 1 has {amount} tokens") as refusal:
            embeddings(server, ["a", text])
        assert refusal.value.code == "context_length_exceeded"


def test_ollamas_sdk_gets_unit_vectors_from_any_model(client):
    response = client.embed("original:latest", TEXTS, options={"temperature": 0.5}, keep_alive="5m")
    np.testing.assert_allclose(response.embeddings, unit(EXPECTED["original"]), atol=1e-5)
    assert response.model == "original:latest"
    assert response.total_duration > response.load_duration > 0
    short = client.embed("original", TEXTS[0], dimensions=5)
    np.testing.assert_allclose(short.embeddings, unit(EXPECTED["original"][:1, :5]), atol=1e-5)
    assert short.prompt_eval_count == 20
    assert client.embed("original").embeddings == client.embed("original", []).embeddings == []


def test_ollamas_older_route_takes_one_prompt(client):
    np.testing.assert_allclose(client.embeddings("original", TEXTS[0]).embedding, EXPECTED["original"][0], atol=1e-5)


def test_ollamas_route_truncates_unless_told_not_to(client):
    response = client.embed("mean", [LETTERS * 10_000, LETTERS, LETTERS[: 2 * (LIMIT - 2)]])
    assert response.embeddings[0] == response.embeddings[1] == response.embeddings[2]
    assert response.prompt_eval_count == 3 * LIMIT
    # The last token of a causal model's input must stay the one that its tokenizer adds.
    cut = client.embed("qwen3", "abcdefgh", options={"num_ctx": 4})
    assert cut.embeddings == client.embed("qwen3", "abc").embeddings
    with pytest.raises(ollama.ResponseError, match="the input length exceeds the context length"):
        client.embed("mean", LETTERS, truncate=False)
    with pytest.raises(ollama.ResponseError, match="num_ctx"):
        client.embed("mean", "a", options={"num_ctx": 2})


def test_keep_alive_says_when_the_model_is_let_go(daemon, client):
    def is_attached():
        return "qwen3" in [each["model"] for each in daemon.status()["clients"]]

    client.embed("qwen3", keep_alive=-1)
    assert is_attached()
    client.embed("qwen3", "a", keep_alive=0)
    wait_until(lambda: not is_attached())


def test_keep_alive_is_seconds_or_a_duration():
    given = {None: None, 7: 7, -1: math.inf, "0": 0, "-0s": 0, "1h30m": 5400, ".5s500ms": 1, "-1m": math.inf}
    assert {each: keep_alive_seconds(each) for each in given} == given
    for wrong in ("", "5", "5 m", "m", "1d", "1s" * 100):
        with pytest.raises(ColibriError, match="keep_alive"):
            keep_alive_seconds(wrong)


def test_documents_are_ranked_by_their_scores(server):
    whole = rerank(server).json()
    np.testing.assert_allclose(in_order(whole["results"]), EXPECTED["sigmoid"], atol=1e-5)
    assert [each["index"] for each in whole["results"]] == np.argsort(-EXPECTED["sigmoid"]).tolist()
    assert (whole["model"], whole["object"]) == ("sigmoid", "list")
    best = rerank(server, top_n=2, return_documents=True, documents=[{"text": each} for each in TEXTS]).json()
    assert best["results"] == [x | {"document": {"text": TEXTS[x["index"]]}} for x in whole["results"][:2]]
    assert rerank(server, query="a", documents=["b", "cd"], top_n=9).json()["usage"]["prompt_tokens"] == 11


def test_a_long_document_is_refused_unless_it_may_be_truncated(server):
    assert "the query with document 1 has 404 tokens" in rerank(server, query="a", documents=["a", LETTERS]).text
    cut = rerank(server, query="a", documents=[LETTERS, LETTERS[: 2 * (LIMIT - 4)]], truncate=True).json()["results"]
    assert cut[0]["relevance_score"] == cut[1]["relevance_score"]
    assert "the query has 403 tokens" in rerank(server, query=LETTERS, truncate=True).text
    for body in ({"documents": []}, {"top_n": 0}, {"query": None}, {"model": "mean"}, {"max_tokens_per_doc": 5}):
        assert rerank(server, **body).status_code == 400


def test_requests_at_once_get_their_own_results(server):
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda text: embeddings(server, [text] * 70), TEXTS))
    for result, alone in zip(results, embeddings(server, TEXTS), strict=True):
        assert same_bits(result, np.tile(alone, (70, 1)))


@pytest.mark.slow
def test_long_work_takes_a_place_in_the_queue_until_its_client_leaves(server):
    def status():
        return server.http.post("/v1/embeddings", json={"model": "qwen3", "input": "a"}).status_code

    def begin():
        return server.begin("/v1/embeddings", model="qwen3", input=["a" * 1000] * 4000)

    lines = [begin() for _ in range(3)]
    assert status() == 200
    while status() != 429:  # One of these may be turned away, if it comes while ours has the last place.
        lines.append(begin())
    assert server.http.get("/health").status_code == 200
    for line in lines:
        line.close()
    wait_until(lambda: server.metric("colibri_requests_total", route="/v1/embeddings", status="499") >= 4)
    assert status() == 200
