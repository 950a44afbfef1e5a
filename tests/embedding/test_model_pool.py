"""Which model a request gets, and which stay loaded."""

from contextlib import closing

from tests.support.api import Server


def test_the_latest_tag_means_the_name_unless_a_model_has_it(sandbox, small):
    for name in ("one", "two", "two:latest"):
        sandbox.colibrid("add", small, "--name", name)
    with closing(Server(sandbox, "one")) as server:
        found = {name: server.http.get(f"/v1/models/{name}") for name in ("one:latest", "two:latest", ":latest", "x")}
    assert [found[name].json()["id"] for name in ("one:latest", "two:latest")] == ["one", "two:latest"]
    assert [found[name].status_code for name in (":latest", "x")] == [404, 404]
