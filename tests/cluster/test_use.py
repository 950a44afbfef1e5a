"""The commands, the API and the dashboard on three machines."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.support.api import Server

FLAGS = ("--max-tokens=30", "--ignore-eos", "--seed=1")
PROMPT = "All work and no play. " * 12


def test_the_cluster_stays_warm_between_clients_and_its_split_is_shown(three):
    head, study, _ = three
    planned = json.loads(head.colibrid("plan", "m", "--cluster", "--json").stdout)
    assert [bool(each["fetch_bytes"]) for each in planned["stages"]] == [
        x["node"] != "attic" for x in planned["stages"]
    ]
    assert "This is an estimate" in head.colibrid("plan", "m", "--cluster", "--context=4000").stdout
    first, second = (head.answer("m", PROMPT, "--cluster", "--draft=2", *FLAGS) for _ in range(2))
    assert first["token_ids"] == second["token_ids"] == head.answer("m", PROMPT, *FLAGS)["token_ids"]
    assert first["drafted_tokens"] > 0
    assert (first["cached_tokens"], second["bytes_read"] < first["bytes_read"], second["expert_misses"]) == (0, True, 0)
    assert second["cached_tokens"] > len(PROMPT) - 32
    nodes = json.loads(study.colibrid("cluster", "status", "--json").stdout)["nodes"]
    assert {x["name"]: x["stages"][0]["layers"] for x in nodes} == {x["node"]: x["layers"] for x in planned["stages"]}
    assert all(each["stages"][0]["experts_in_memory"] for each in nodes)
    assert study.answer("m", PROMPT, "--cluster", *FLAGS)["token_ids"] == first["token_ids"]


def test_the_api_and_the_dashboard(three):
    head = three[0]

    def ask(server, number):
        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array"}}}
        options = {"response_format": schema} if number % 2 else {}
        messages = [{"role": "user", "content": PROMPT[number:]}]
        return server.chat(messages, seed=number, max_tokens=20, **options).choices[0].message.content

    with closing(Server(head, "m")) as server:
        expected = [ask(server, number) for number in range(6)]
    head.colibrid("stop")
    with closing(Server(head, "m", "--cluster", "--prefill-chunk=50")) as server, ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda number: ask(server, number), range(6))) == expected
        state = server.http.get("/dashboard/state?experts").json()
    [model] = state["status"]["models"]
    assert model["experts"]["ram"] > 0.9 * model["experts"]["total"] > head.model_status("m")["experts"]["ram"]
    assert {drive["path"].partition(":")[0] for drive in state["status"]["drives"]} >= {"study", "shed"}
    assert "Traceback" not in server.log.read_text()


def test_batch(three, tmp_path):
    body = {"max_tokens": 12, "seed": 1}
    lines = [{"custom_id": str(n), "url": "/v1/completions", "body": body | {"prompt": PROMPT[n:]}} for n in range(9)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def texts(*flags):
        results = map(json.loads, three[0].client("batch", "m", tmp_path / "in.jsonl", *flags).stdout.splitlines())
        return {each["custom_id"]: each["response"]["body"]["choices"][0]["text"] for each in results}

    assert texts("--cluster") == texts()
