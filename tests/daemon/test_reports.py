"""`plan`, `doctor`, `inspect` and `status --watch`."""

import json
import re
import shutil
import signal

import pexpect
import pytest

from colibrid.common.sizes import MIB
from tests.support import tiny
from tests.support.sandbox import command
from tests.support.worker import digest_of


def report(sandbox, *arguments, **options):
    return json.loads(sandbox.colibrid(*arguments, "--json", **options).stdout)


@pytest.mark.slow
@pytest.mark.parametrize("ram", ["5M", "11M", "64M"])
def test_plan_says_what_the_daemon_then_holds(sandbox, wide, ram):
    plan = report(sandbox, "plan", wide, f"--ram={ram}")
    assert not sandbox.home.exists()
    sandbox.serve(ram)
    digest_of(wide, tiny.TOKENS)
    assert plan["experts"]["ram"] == sandbox.model_status("wide")["experts"]["ram"]
    assert plan["tokens_per_second"] > 0
    assert (plan["read_bytes_per_token"] == 0) == (plan["experts"]["ram"] == 16)
    assert f"{plan['experts']['ram']} of 16 fit" in sandbox.colibrid("plan", "wide").stdout


@pytest.mark.slow
def test_plan_counts_the_state_of_a_context(sandbox, tmp_path):
    model = tiny.write_model(tmp_path / "m", **tiny.WIDE | {"max_position_embeddings": 1_000_000})
    short = report(sandbox, "plan", model, "--ram=64M")
    tokens = short["max_kv_tokens"] // 32 * 32
    long = report(sandbox, "plan", model, "--ram=64M", f"--context={tokens}")
    assert (long["fits"], long["context_tokens"]) == (True, tokens)
    assert long["context_bytes"] == tokens * short["kv_bytes_per_token"]
    assert long["experts"]["ram"] < short["experts"]["ram"]
    too_long = sandbox.colibrid("plan", model, "--ram=64M", f"--context={tokens + 32}").stdout
    assert f"do not fit: the minimum is --ram 65M, or --context {tokens}" in too_long
    assert "this model is 1000000" in sandbox.colibrid("plan", model, "--context=1000001", code=1).stderr


def test_plan_names_the_minimum_that_the_daemon_names(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "m", vocab_size=10_000, **tiny.WIDE)
    sandbox.serve("5M")
    [minimum] = re.findall(r"--ram \d+M", sandbox.client("run", folder, "Hi", code=1).stderr)
    assert f"do not fit: the minimum is {minimum}" in sandbox.colibrid("plan", "m").stdout
    assert "no model is named 'typo'" in sandbox.colibrid("plan", "typo", code=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["int4-experts", "int8"])
def test_a_plan_from_the_hub_downloads_no_weights_and_comes_true(sandbox, tmp_path, hub, quant):
    tiny.write_model(tmp_path / "hub/acme/big", shards=2, vocab_size=40_000, intermediate_size=4096)
    before = report(sandbox, "plan", "acme/big", "--ram=14M", f"--quant={quant}")
    assert not [file for file in hub if file.endswith(".safetensors")]
    assert before["download_bytes"] > 64 * MIB
    after = report(
        sandbox, "plan", sandbox.colibrid("pull", "acme/big", f"--quant={quant}").stdout.strip(), "--ram=14M"
    )
    for key in ("dense_bytes", "expert_bytes", "experts", "min_ram_bytes"):
        assert before[key] == after[key], key


@pytest.mark.slow
def test_doctor_changes_nothing_and_finds_what_is_broken(sandbox, tmp_path):
    assert "not running" in sandbox.colibrid("doctor").stdout
    assert not sandbox.home.exists()
    folder = tiny.write_model(tmp_path / "m")
    sandbox.colibrid("mirror", folder, tmp_path / "mirror")
    assert sandbox.colibrid("doctor").stdout.count("reads at") == 2
    shutil.rmtree(tmp_path / "mirror")
    assert "a mirror is unusable" in sandbox.colibrid("doctor").stdout
    (folder / "model.safetensors").write_bytes(b"")
    (sandbox.home / "config.toml").write_text('idle-timeout = "soon"')
    findings = report(sandbox, "doctor", code=1, env={"COLIBRI_SIMD": "abacus"})
    failed = [(each["check"], each["model"]) for each in findings["checks"] if each["status"] == "failure"]
    assert (findings["ok"], failed) == (False, [("cpu", None), ("settings", None), ("model", "m")])


def test_inspect_shows_each_layers_encoding_size_and_heat(sandbox, wide):
    sandbox.colibrid("pull", wide, "--compress", "--quant=int8", "--name=q")
    assert "none yet: it is learned" in sandbox.colibrid("inspect", "q").stdout
    digest_of("q")
    found = report(sandbox, "inspect", "q")
    assert (found["has_checksums"], list(found["dense_bytes_by_encoding"])) == (True, ["int8-tile-v1", "f32"])
    for layer in found["layers"]:
        assert (layer["encodings"], layer["size_bytes"]) == (["int8-tile-v1"], 8 * 261_120)
        assert layer["stored_bytes"] < layer["size_bytes"]
        assert sum(layer["heat"]) == pytest.approx(2, abs=1e-3)
    assert re.search(
        r"1 +int8-tile-v1 +2\.0 MiB, zstd 9\d% +8/8 +8 +█?[▁-█]+ +\d \d \d", sandbox.colibrid("inspect", "q").stdout
    )


def test_watch_follows_the_daemon_until_ctrl_c(sandbox, wide):
    sandbox.serve()
    piped = sandbox.spawn(command("colibrid", "status", "--watch", "--json"))
    program, *arguments = command("colibrid", "status", "--watch")
    with pexpect.spawn(
        program,
        arguments,
        encoding="utf-8",
        dimensions=(30, 200),
        env={"TERM": "xterm", "COLIBRI_HOME": str(sandbox.home)},
    ) as terminal:
        terminal.expect("Clients: none")
        assert json.loads(piped.stdout.readline())["models"] == []
        digest_of(wide)
        terminal.expect("NOW")
        terminal.sendintr()
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 130
    assert any(json.loads(line)["models"] for line in piped.stdout)
    piped.send_signal(signal.SIGINT)
    assert piped.wait() == 130
