"""Which model a request gets, and which stay loaded."""

from contextlib import closing

import msgspec
import openai
import pytest

import colibri_client
from colibrid.common.errors import ColibriError
from colibrid.storage.index import Index
from tests.embedding.helpers import embed, loaded
from tests.support import encoders, tiny
from tests.support.api import Server
from tests.support.sandbox import wait_until


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return encoders.EMBEDDERS["mean"](tmp_path_factory.mktemp("models") / "embedder")


def attachments(sandbox, name):
    return sandbox.log.read_text().count(f"attached to {name}\n")


def post(server, route, **body):
    return server.http.post(route, json=body).raise_for_status().json()


@pytest.mark.slow
def test_the_latest_tag_means_the_name_unless_a_model_has_it(sandbox, small):
    for name in ("one", "two", "two:latest"):
        sandbox.colibrid("add", small, "--name", name)
    with closing(Server(sandbox, "one")) as server:
        found = {name: server.http.get(f"/v1/models/{name}") for name in ("one:latest", "two:latest", ":latest", "x")}
    assert [found[name].json()["id"] for name in ("one:latest", "two:latest")] == ["one", "two:latest"]
    assert [found[name].status_code for name in (":latest", "x")] == [404, 404]


def test_an_embedding_model_is_never_the_default_and_generates_nothing(sandbox, small, embedder):
    with loaded(embedder) as runner, pytest.raises(ColibriError, match="embedder is an embedding model"):
        runner.logits([1])
    with pytest.raises(ColibriError, match="name a model that generates text"):
        loaded(None)
    for arguments in (["run", "embedder", "Hi"], ["run", "embedder", "Hi", "--raw"], ["chat", "embedder"]):
        assert "embedder is an embedding model" in sandbox.client(*arguments, stdin=b"Hi\n", code=1).stderr
    sandbox.colibrid("add", small, "--name=unused")
    for model in (small, embedder):
        colibri_client.load(model).close()
    sandbox.colibrid("add", small, "--name=other")
    with loaded(None) as runner, pytest.raises(ColibriError, match="unused is a model that generates text"):
        embed(runner)


def test_tasks_and_contexts_are_known_without_loading_and_from_an_older_index(sandbox, small, embedder):
    def described():
        return {each["name"]: (each["task"], each["context"]) for each in sandbox.status()["models"]}

    for model in (small, embedder):
        sandbox.colibrid("add", model)
    expected = {"small": ("generation", 1024), "embedder": ("embedding", 300)}
    assert described() == expected
    sandbox.colibrid("stop")
    with closing(Index(sandbox.home / "state/index")) as index:
        for record in index.records():
            index.put_record(msgspec.structs.replace(record, task="generation", context=None))
    sandbox.serve()
    wait_until(lambda: described() == expected)


def test_a_batch_takes_as_many_inputs_as_the_budget_has_room_for(sandbox, tmp_path):
    sandbox.serve("40M")
    wide = {"head_dim": 512, "num_key_value_heads": 4, "num_hidden_layers": 4}  # 2 MiB for each KV block
    with loaded(encoders.write_qwen3(tmp_path / "m", **wide)) as runner:
        assert (embed(runner, ["abc"] * 64) == embed(runner, "abc")).all()
        with pytest.raises(ColibriError, match="--ram"):
            embed(runner, ["abc", "a" * 1000])


@pytest.mark.slow
def test_retrieval_between_chats_loads_each_model_once(sandbox, tmp_path, small, embedder):
    for model in (small, encoders.RERANKERS["logits"](tmp_path / "reranker")):
        sandbox.colibrid("add", model)
    with closing(Server(sandbox, embedder)) as server:
        for _ in range(2):
            assert post(server, "/v1/embeddings", input="a")["model"] == "embedder"
            assert post(server, "/v1/rerank", query="a", documents=["b"])["model"] == "reranker"
            assert server.chat(max_tokens=1, temperature=0).model == "small"
        with pytest.raises(openai.BadRequestError, match="embedder is an embedding model"):
            server.chat(model="embedder")
        assert [attachments(sandbox, name) for name in ("small", "embedder", "reranker")] == [1, 1, 1]
        sandbox.colibrid("stop")
        assert post(server, "/v1/embeddings", input="a")["data"]


@pytest.mark.slow
def test_an_idle_model_of_another_task_makes_way_if_memory_is_short(sandbox, tmp_path):
    sandbox.serve("40M")
    wide = {"intermediate_size": 16384}  # 24 MiB and 21 MiB
    chat = tiny.write_model(tmp_path / "chat", **tiny.LLAMA | wide)
    sandbox.colibrid("add", encoders.write_bert(tmp_path / "embedder", **wide, num_hidden_layers=4))
    with closing(Server(sandbox, chat)) as server:
        assert post(server, "/v1/embeddings", input="a")["data"]
        assert server.chat(max_tokens=1, temperature=0).model == "chat"
    assert attachments(sandbox, "chat") == 2
