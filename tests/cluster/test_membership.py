"""Starting, joining and leaving, and who can get in."""

import json
import os
import signal
import socket
import stat
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.api import Server
from tests.support.ray_nodes import descendants, signal_all
from tests.support.sandbox import command, is_running, wait_until

LOOPBACK = ("0100007F", "0000000000000000FFFF00000100007F")


def listening_addresses(pids):
    links = {str(each.readlink()) for pid in pids for each in Path(f"/proc/{pid}/fd").glob("*") if each.is_symlink()}
    rows = [line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in links]


def test_it_listens_on_loopback_alone_and_the_token_is_in_one_private_file(three):
    head = three[0]
    token = head.line.split()[0].partition("=")[2].encode()
    chat = head.spawn(command("colibri-client", "chat", "m", "--cluster", "--max-tokens=3", "--seed=1"))
    chat.stdin.write(b"Hi\n")
    chat.stdin.flush()
    wait_until(lambda: all(each.status()["clients"] for each in three), 120)
    pids = [chat.pid, *(pid for each in three for pid in [*each.ray_pids, each.status()["pid"]])]
    addresses = listening_addresses(pids)
    assert len(addresses) > 10
    assert set(addresses) <= set(LOOPBACK)
    assert not [
        pid for pid in pids for name in ("cmdline", "environ") if token in Path(f"/proc/{pid}/{name}").read_bytes()
    ]
    chat.communicate()
    for each in three:
        scratch = Path(each.membership["scratch"])
        files = [path for folder in (each.home, scratch) for path in folder.rglob("*") if path.is_file()]
        [holder] = [path for path in files if token in path.read_bytes()]
        assert [stat.S_IMODE(path.stat().st_mode) for path in (holder, scratch)] == [0o600, 0o700]
    assert "Usage stats collection is disabled" in (head.home / "state/cluster/ray.log").read_text()


def test_nobody_gets_in_without_the_token(three, node, small):
    head = three[0]
    stranger = node("stranger")
    address = head.membership["address"]
    for more in ({}, {"RAY_AUTH_MODE": "disabled"}, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64}):
        env = {"RAY_ADDRESS": address, "HOME": str(stranger.home), **more}
        assert "refuses this client" in stranger.colibrid("cluster", "status", env=env, code=1).stderr
    assert "has no token" in stranger.colibrid("cluster", "join", address, code=1).stderr
    assert "refuses this token" in stranger.join(head.line, env={"COLIBRI_CLUSTER_TOKEN": "0" * 64}, code=1).stderr
    assert "is in no cluster" in stranger.client("run", small, "Hi", "--cluster", code=1).stderr
    assert len(json.loads(head.colibrid("cluster", "status", "--json").stdout)["nodes"]) == 3


def test_mistakes_are_named(three, node):
    head, study, _ = three
    assert head.colibrid("cluster", "start").stdout == head.line
    assert "Run `colibrid cluster leave` first" in study.colibrid("cluster", "start", code=1).stderr
    assert "Run `colibrid cluster leave` first" in study.join(head.line, code=1).stderr
    new = node("new")
    port = head.membership["address"].rpartition(":")[2]
    assert "Address already in use" in new.colibrid("cluster", "start", f"--port={port}", code=1).stderr
    assert "is no machine's address" in new.colibrid("cluster", "start", "--host=0.0.0.0", code=1).stderr
    env = {"COLIBRI_CLUSTER_TOKEN": "0"}
    assert "is not HOST:PORT" in new.colibrid("cluster", "join", "attic", env=env, code=1).stderr
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "no cluster answers" in new.colibrid("cluster", "join", address, env=env, code=1).stderr


def test_another_arithmetic_is_refused_by_name_and_leaving_ends_that_node_alone(three, node, tmp_path):
    head = three[0]
    (tmp_path / "sitecustomize.py").write_text("import colibri_kernels\ncolibri_kernels.ARITHMETIC_VERSION = 99\n")
    newer = node("newer")
    newer.join(head.line, env={"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])})
    refusal = head.client("run", "m", "Hi", "--cluster", code=1).stderr
    assert "newer (127.0.0.1) has version 99 of the arithmetic" in refusal
    pids, scratch = newer.ray_pids, Path(newer.membership["scratch"])
    newer.colibrid("cluster", "leave")
    wait_until(lambda: not any(map(is_running, pids)))
    assert not scratch.exists()
    assert not (newer.home / "state/cluster/token").exists()
    assert len(head.answer("m", "Hi", "--cluster", "--max-tokens=3", "--ignore-eos")["token_ids"]) == 3


def test_a_ray_cluster_that_we_did_not_start_works_too(node, small):
    """Its node has another home than the caller, and no daemon yet."""
    worker, caller = node("worker"), node("caller")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    theirs = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "1" * 64, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        options = (f"--port={port}", f"--temp-dir={scratch}", "--include-dashboard=false", "--disable-usage-stats")
        arguments = command("ray", "start", "--head", "--block", "--object-store-memory=100000000", *options)
        ray = worker.spawn(arguments, env=os.environ | theirs | {"COLIBRI_HOME": str(worker.home)})
        try:
            wait_until(Path(scratch, "ray_current_cluster").exists, 120)
            flags = ("Hi", "--max-tokens=9", "--ignore-eos", "--seed=1")
            found = caller.answer(small, *flags, "--cluster", env=theirs | {"RAY_ADDRESS": f"127.0.0.1:{port}"})
            assert found["token_ids"] == caller.answer(small, *flags)["token_ids"]
        finally:
            pids = descendants(ray.pid)
            signal_all(pids, signal.SIGKILL)
            wait_until(lambda: not any(map(is_running, pids)))
    assert worker.model_status("small")["experts"]["ram"] > 0  # Its daemon has outlived the actor that started it.


def test_actors_import_nothing_from_the_callers_folder(three, tmp_path):
    (tmp_path / "zstandard.py").write_text("raise SystemExit\n")
    assert len(json.loads(three[0].colibrid("cluster", "status", "--json", cwd=tmp_path).stdout)["nodes"]) == 3


def test_a_server_outlives_its_cluster_and_says_what_to_do(node, small):
    head = node("head")
    head.start()
    port = head.membership["address"].rpartition(":")[2]
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    with closing(Server(head, small, "--cluster")) as server:
        assert server.http.post("/v1/chat/completions", json=request).status_code == 200
        head.colibrid("cluster", "leave")
        head.colibrid("cluster", "start", f"--port={port}")
        for _ in range(2):
            answer = server.http.post("/v1/chat/completions", json=request | {"stream": True})
            assert "Start the program again" in answer.text
