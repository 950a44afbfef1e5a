"""What the daemon learns outlives it, and its memory stays in bounds."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri_client
from colibri_client import ColibriError
from colibrid.common.sizes import MIB
from colibrid.formats.folders import read_manifest
from colibrid.ipc import protocol
from colibrid.storage.usage_file import engine_id, read_usage
from tests.support import tiny
from tests.support.sandbox import is_running, wait_until
from tests.support.worker import digest_of

HEADER = f"-1 2 8\n-2 1 {engine_id('granitemoe')}\n"


def details(sandbox, name="wide"):
    return sandbox.ask(protocol.Inspect(name))


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_the_hottest_experts_are_back_before_any_client_asks(sandbox, wide, ending):
    pid = sandbox.serve("11M")
    with colibri_client.load(wide) as model:
        list(model.chat([{"role": "user", "content": "Hi"}], max_tokens=30, temperature=0))
        learned, index = details(sandbox).heat, sandbox.home / "state/index/data.mdb"
        if ending == signal.SIGKILL:
            wait_until(lambda: np.float32(learned).tobytes() in index.read_bytes())
            sandbox.colibrid("list")  # the commit follows the data
        os.kill(pid, ending)
        wait_until(lambda: not is_running(pid))
    sandbox.serve("11M")
    wait_until(lambda: sandbox.model_status("wide")["experts"] == {"total": 16, "vram": 0, "ram": 8, "pinned": 2})
    after, hottest = details(sandbox), np.argsort(-np.float32(learned), kind="stable").tolist()
    assert after.heat == pytest.approx(learned)
    assert (after.in_ram, after.pinned) == (sorted(hottest[:8]), sorted(hottest[:2]))


def test_a_model_that_fits_is_read_whole_once_it_has_been_used(sandbox, wide):
    sandbox.serve("256M")
    with colibri_client.load(wide):
        assert details(sandbox).in_ram == []
    digest_of(wide, [1])
    wait_until(lambda: details(sandbox).in_ram == list(range(16)))


def test_of_a_model_that_does_not_fit_only_the_experts_in_use_are_read(sandbox, wide):
    sandbox.serve("15M")
    digest_of(wide, [1])
    assert len(details(sandbox).in_ram) < 8
    assert sandbox.status()["ram"]["used_bytes"] < 13 * MIB


def test_a_daemon_that_a_command_starts_loads_nothing_and_rm_forgets_the_heat(sandbox, wide):
    digest_of(wide)
    sandbox.colibrid("stop")
    sandbox.colibrid("list")
    assert (details(sandbox).heat_tokens > 0, sandbox.status()["ram"]["used_bytes"]) == (True, 0)
    sandbox.colibrid("rm", "wide")
    sandbox.colibrid("add", wide)
    assert details(sandbox).heat_tokens == 0


def test_a_model_that_has_gone_does_not_keep_the_daemon_from_starting(sandbox, tmp_path):
    digest_of(folder := tiny.write_model(tmp_path / "m"))
    sandbox.colibrid("stop")
    (folder / "model.safetensors").unlink()
    sandbox.serve()
    wait_until(lambda: "is not preloaded" in sandbox.log.read_text())


def test_colibris_usage_file_is_imported_and_left_alone(sandbox, tmp_path):
    usage = tiny.write_model(tmp_path / "m", **tiny.WIDE) / ".coli_usage"
    usage.write_bytes(text := f"\ufeff{HEADER}0 5 60\n0 6 40\n1 7 10\n1 7 80\n1 0 10\n".replace("\n", "\r\n").encode())
    sandbox.serve("7M")
    with colibri_client.load(usage.parent):
        wait_until(lambda: details(sandbox, "m").in_ram == [5, 6, 8, 15])
    assert (details(sandbox, "m").pinned, usage.read_bytes()) == ([15], text)
    usage.write_text("-1 78 256\n")
    assert (
        "is for 78 layers of 256 experts, not 2 of 8, so it is ignored" in sandbox.colibrid("add", usage.parent).stderr
    )


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("", None),
        ("0 1 4  -7 0 9\t9 0 9\n0 8 9\n1 2 2 end 1 3 9", {1: 1.0, 10: 0.5}),
        ("-2 2 0", "has format 2"),
        ("-2 1 3815245270", "another family"),
        ("IKU1\2", "is not a list"),
        ("IKU1\2\0\0\0", "is not UTF-8 text"),
    ],
)
def test_usage_files(tmp_path, text, outcome):
    manifest = read_manifest(tiny.write_model(tmp_path))
    (tmp_path / ".coli_usage").write_text(text)
    assert engine_id("glm_moe_dsa") == 3815245270
    if isinstance(outcome, str):
        with pytest.raises(ColibriError, match=outcome):
            read_usage(manifest)
    else:
        history = read_usage(manifest)
        assert (history and {expert: rate for expert, rate in enumerate(history.rates) if rate}) == outcome


@given(numbers=st.lists(st.integers(0, 9) | st.integers(-(10**12), 10**12).filter(lambda n: n not in (-1, -2))))
def test_any_counts_give_rates(tmp_path_factory, small, numbers):
    manifest = read_manifest(small)
    manifest.folder = str(tmp_path_factory.getbasetemp())
    Path(manifest.folder, ".coli_usage").write_text(HEADER + " ".join(map(str, numbers)))
    history = read_usage(manifest)
    assert history is None or (history.rates.min() >= 0 and 0 < history.rates.max() <= 1)


def test_an_idle_timeout_gives_memory_back_and_changes_no_answer(sandbox, wide):
    sandbox.serve("256M", "--idle-timeout=0.5s")
    with colibri_client.load(wide) as model:
        expected = model.logits(tiny.TOKENS)
        wait_until(lambda: sandbox.status()["ram"]["used_bytes"] <= 2 * MIB)
        assert (model.logits(tiny.TOKENS) == expected).all()
    wait_until(lambda: sandbox.status()["ram"]["used_bytes"] == 0)
    assert json.loads(sandbox.colibrid("inspect", wide, "--json").stdout)["heat_tokens"] > 0


@pytest.mark.slow
def test_the_daemon_stays_within_its_budget_on_a_model_four_times_as_large(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "m", dtype=np.float16, intermediate_size=10240, num_local_experts=32)
    sandbox.colibrid("mirror", folder, tmp_path / "mirror", "--compress")
    sandbox.colibrid("stop")
    pid, random = sandbox.serve("60M"), np.random.RandomState(0)
    assert sandbox.model_status("m")["size_bytes"] >= 4 * 60 * MIB
    for length in [*random.randint(1, 20, 20), 1024]:
        digest_of("m", random.randint(0, 259, length).tolist(), prefill_chunk=4 if length < 20 else 512)
    peak = 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    assert 60 * MIB < peak <= 60 * MIB + 100e6
