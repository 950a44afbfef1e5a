"""A pull holds a shard or two at a time, and ends with the same bytes however often it is interrupted."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from colibrid.common.errors import ColibriError
from colibrid.convert import writer
from colibrid.convert.pull import pull
from colibrid.formats.folders import read_manifest
from tests.support import tiny
from tests.support.containers import write_container, write_fp8, write_twin
from tests.support.sandbox import command

SIZES = tiny.GLM | {"moe_intermediate_size": 200, "n_routed_experts": 4}
# Dies as a kill would, at the nth call of a function of `os`.
DYING = """
import itertools, os, pathlib, sys
from colibrid.convert.pull import pull
name, last, source, target = sys.argv[1:]
real, calls = getattr(os, name), itertools.count(1)
setattr(os, name, lambda *given: os._exit(9) if next(calls) == int(last) else real(*given))
pull(pathlib.Path(source), "int4", pathlib.Path(target), compress=True)
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def fp8(tmp_path, hub):
    return write_fp8(tmp_path / "hub/acme/glm", shards=7, **SIZES)


def test_fp8_converts_to_what_its_values_do_with_the_head_at_int8(tmp_path, monkeypatch, fp8):
    pull(write_twin(tmp_path / "twin", fp8, **SIZES), "int4", tmp_path / "expected")
    monkeypatch.setattr(writer, "STRIP_VALUES", 1)
    pull(tmp_path / "hub/acme/glm", "int4", tmp_path / "out")
    manifest = read_manifest(tmp_path / "out")
    assert manifest.checksums == read_manifest(tmp_path / "expected").checksums
    encodings = {expert.layer: expert.matrices["up"].encoding[:4] for expert in manifest.experts}
    assert (encodings, manifest.mtp_layer) == ({1: "int4", 2: "int4", 3: "int4", 4: "int8"}, 4)
    names = ["3.self_attn.o_proj", "2.self_attn.indexer.wk", "4.self_attn.o_proj", "4.eh_proj", "4.mlp.gate"]
    found = [manifest.dense[f"model.layers.{name}.weight"].encoding[:4] for name in names]
    assert found == ["int4", "int8", "int8", "int8", "f32"]


def test_an_fp8_nan_is_refused(tmp_path, fp8):
    down = read_manifest(source := tmp_path / "hub/acme/glm").experts[0].matrices["down"]
    with (source / down.file).open("r+b") as file:
        os.pwrite(file.fileno(), np.array(np.nan, ml_dtypes.float8_e4m3fn).tobytes(), down.offset + 9)
    with pytest.raises(ColibriError, match=r"experts\.1\.0\.down in .* holds NaN"):
        pull(source, "int4", tmp_path / "out")


def test_a_shard_stays_only_while_a_matrix_or_its_scales_are_to_come(sandbox, tmp_path, hub, fp8):
    beside = []
    hub.before = lambda file: beside.append(len(list((tmp_path / "out").rglob("model-*.safetensors"))))
    sandbox.colibrid("pull", "acme/glm", "--to", tmp_path / "out")
    assert sorted(file for file in hub if file.endswith(".safetensors")) == [
        f"model-{n:05}-of-00007.safetensors" for n in range(1, 8)
    ]
    assert set(beside) == {0, 1}
    assert not list((tmp_path / "hf").rglob("*.safetensors"))
    assert len(sandbox.answer("glm", "Hi", "--max-tokens=3", "--ignore-eos")["token_ids"]) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_download_goes_on_from_its_shard(sandbox, tmp_path, hub, fp8, stop, code):
    sandbox.colibrid("pull", "acme/glm", "--to", tmp_path / "whole", "--name=whole")
    arguments = ("pull", "acme/glm", "--to", tmp_path / "out")
    hub.before = lambda file: file.startswith("model-00005") and (child.send_signal(stop), child.wait())
    child = sandbox.spawn(command("colibrid", *arguments))
    assert child.wait() == code
    hub.before, hub[:] = None, []
    assert "unfinished pull of acme/glm" in sandbox.colibrid(*arguments, "--quant=int8", code=1).stderr
    assert "Resuming: 4 of 7" in sandbox.colibrid(*arguments).stderr
    assert [file[6:11] for file in hub if file.endswith(".safetensors")] == ["00005", "00006", "00007"]
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("function", ["fsync", "rename"])
def test_a_kill_at_any_write_is_survived(tmp_path, fp8, function):
    pull(source := tmp_path / "hub/acme/glm", "int4", tmp_path / "whole", compress=True)
    for last in itertools.count(2):
        dying = [sys.executable, "-c", DYING, function, str(last), source, tmp_path / "out"]
        if not (result := subprocess.run(dying, capture_output=True, check=False)).returncode:
            break
        assert result.returncode == 9, result.stderr
    assert last > 4
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_full_disk_is_named_and_the_pull_resumes(tmp_path, monkeypatch, fp8):
    pull(source := tmp_path / "hub/acme/glm", "int4", tmp_path / "whole")
    sync, calls, usage = os.fsync, itertools.count(), shutil.disk_usage(tmp_path)

    def filling(descriptor):
        if next(calls) == 15:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    with pytest.raises(ColibriError, match=r"No space left on device.*same command to resume"):
        pull(source, "int4", tmp_path / "out")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    with pytest.raises(ColibriError, match=r"Free \d+\.\d KiB"):
        pull(source, "int4", tmp_path / "out")
    # Less than the whole model: what is written already counts.
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=sum(map(len, contents(tmp_path / "whole").values())) * 0.9)
    )
    pull(source, "int4", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.slow
def test_a_dense_part_that_will_not_fit_is_said_before_any_download(sandbox, tmp_path, hub):
    tiny.write_model(tmp_path / "hub/acme/glm", **tiny.GLM, intermediate_size=30_000, dtype=np.float16)
    sandbox.serve("9M")
    assert "With --quant int4 they take 6.0 MiB, and fit" in sandbox.colibrid("pull", "acme/glm", code=1).stderr
    assert not [file for file in hub if file.endswith(".safetensors")]
    assert sandbox.colibrid("pull", "acme/glm", "--quant=int4-experts").stderr.startswith("Warning: at int4-experts")
    assert "Warning" not in sandbox.colibrid("pull", "acme/glm", "--quant=int4").stderr
    sandbox.answer("glm-int4", "Hi", "--max-tokens=1")


@pytest.mark.slow
@pytest.mark.parametrize("damaged", ["downloads/*.safetensors", "converted/experts-002.safetensors"])
def test_what_an_earlier_try_left_is_not_trusted(sandbox, tmp_path, hub, fp8, damaged):
    sandbox.colibrid("pull", "acme/glm", "--to", tmp_path / "whole", "--name=whole")
    staging, seen = sandbox.home / "models/glm/.colibrid-partial", []

    def kill_while_one_waits(_):
        seen.extend(staging.glob("downloads/*.safetensors"))
        if seen:
            child.kill()

    hub.before = kill_while_one_waits
    child = sandbox.spawn(command("colibrid", "pull", "acme/glm"))
    assert child.wait() == -9
    hub.before = None
    assert "glm holds an unfinished pull" in sandbox.colibrid("list").stderr
    [path] = staging.glob(damaged)
    path.write_bytes(path.read_bytes()[:9000].ljust(path.stat().st_size * ("downloads" in damaged), b"\0"))
    sandbox.colibrid("pull", "acme/glm")
    assert contents(staging.parent) == contents(tmp_path / "whole")


def test_a_bad_download_costs_only_itself(sandbox, tmp_path, hub, fp8):
    shard = tmp_path / "hub/acme/glm/model-00006-of-00007.safetensors"
    last = shard.stat().st_size - 1
    hub.before = lambda file: file.startswith("model-00005") and tiny.flip_byte(shard, last)
    assert "is not the shard that the hub described" in sandbox.colibrid("pull", "acme/glm", code=1).stderr
    tiny.flip_byte(shard, last)
    hub.before = None
    assert "Resuming: 5 of 7" in sandbox.colibrid("pull", "acme/glm").stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_lora_rank": 32}, "has the shape (72, 64), but config.json calls for (40, 64)"),
        ({"n_shared_experts": None}, "n_shared_experts"),
        ({"indexer_types": ["full"] * 4}, "calls for model.layers.1.self_attn.indexer"),
    ],
)
def test_a_model_that_would_not_load_is_refused_before_any_download(sandbox, tmp_path, hub, changes, message):
    path = tiny.write_model(tmp_path / "hub/acme/glm", **tiny.GLM) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert message in sandbox.colibrid("pull", "acme/glm", code=1).stderr
    assert not [file for file in hub if file.endswith(".safetensors")]
    assert message in sandbox.colibrid("add", path.parent, code=1).stderr


@pytest.mark.slow
def test_a_container_on_the_hub_can_be_planned_and_says_how_to_get_it(sandbox, tmp_path, hub):
    write_container(tmp_path / "hub/acme/container", lambda _: "int8-row-v1")
    assert "at int8-row" in sandbox.colibrid("plan", "acme/container").stdout
    assert "hf download acme/container" in sandbox.colibrid("pull", "acme/container", code=1).stderr
