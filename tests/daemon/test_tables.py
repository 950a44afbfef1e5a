"""Flash-Next's n-gram table: it stays on disk, and every row that is read from there is checked."""

import errno
import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import dequantize, quantize
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import colibri_client
from colibri_client.runtime.tables import read_rows
from colibrid.common.errors import ColibriError
from colibrid.formats.blocks import TABLE_BLOCK_BYTES
from colibrid.formats.folders import read_manifest
from colibrid.formats.tables import SEGMENT_BYTES
from colibrid.ipc import protocol
from tests.gguf_models.test_families import logits
from tests.kv.helpers import opened
from tests.support import tiny
from tests.support.gguf_files import write_gguf

TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"
# In float32 the table has 15 MB, and each of its shards more than one segment.
CONFIG = tiny.FLASH_NEXT | {"ple_embed_dim": 384, "ngram_vocab_size_base": 10_000, "split_ngram_parts": 3}
SMALL = tiny.FLASH_NEXT | {"ple_embed_dim": 128}


def table_of(weights):
    return np.vstack([weights[name] for name in weights if ".shard_" in name])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tables") / "large", shards=2, **CONFIG)


def rows_from(runner, rows):
    engine = runner.engine
    [lookup] = engine.decoder.lookups
    return read_rows(engine._connection, engine._pool, lookup.table, np.array(rows), lookup.scale)


def test_any_rows_come_back_as_they_are_stored(sandbox, large):
    expected = table_of(tiny.tensors(tiny.CONFIG | CONFIG))
    per_segment, per_shard = SEGMENT_BYTES // expected[0].nbytes, -(-len(expected) // 3)
    edges = [0, per_segment - 1, per_segment, per_shard - 1, per_shard, len(expected) - 1]
    with opened(large) as runner:

        @settings(max_examples=20, suppress_health_check=list(HealthCheck))
        @given(st.lists(st.integers(0, len(expected) - 1) | st.sampled_from(edges), min_size=1))
        def check(rows):
            assert (rows_from(runner, rows) == expected[rows]).all()

        check()
        many = list(range(2 * protocol.MAX_TABLE_ROWS + 1))
        assert (rows_from(runner, many) == expected[many]).all()
        for table, row in ((TABLE, len(expected)), ("lm_head.weight", 0)):
            with pytest.raises(ColibriError, match="has no table"):
                runner.engine._connection.ask(protocol.ReadRows(table, [row]), protocol.Rows)


def test_it_runs_in_a_budget_smaller_than_its_table_and_reads_only_the_rows_that_it_needs(sandbox, large):
    sandbox.serve("12M")
    with opened(large) as runner:
        runner.logits(tiny.TOKENS)
        before = runner.engine.bytes_read()
        runner.logits(tiny.TOKENS[:5])
        assert 0 < runner.engine.bytes_read() - before <= 5 * 4 * 2 * TABLE_BLOCK_BYTES
    plan = json.loads(sandbox.colibrid("plan", "large", "--json").stdout)
    assert plan["fits"]
    assert sandbox.status()["ram"]["used_bytes"] <= 12 << 20


def test_a_damaged_row_is_refused_or_else_read_from_a_mirror(sandbox, tmp_path, large):
    folder = shutil.copytree(large, tmp_path / "m")
    sandbox.colibrid("add", folder)
    sandbox.colibrid("verify", "m")
    intact = shutil.copytree(folder, tmp_path / "mirror")
    last = read_manifest(folder).tables[TABLE][-1]
    with opened("m") as runner:
        row = runner.engine.decoder.lookups[0].table.rows - 300
        expected = rows_from(runner, [0, row])
        tiny.flip_byte(folder / last.file, last.offset + last.nbytes - 300 * expected[0].nbytes)
        with pytest.raises(ColibriError, match=f"the checksum of a part of {TABLE} fails"):
            rows_from(runner, [0, row])
        sandbox.colibrid("add", folder, f"--mirror={intact}")
        assert (rows_from(runner, [0, row]) == expected).all()
    assert "ngram_embedding fails" in "".join(sandbox.colibrid("verify", "m", code=1).stdout.splitlines())


def test_a_drive_that_hangs_is_left_for_a_mirror(sandbox, tmp_path, large):
    sandbox.serve_faulty("64M", {})
    sandbox.colibrid("add", large)
    sandbox.colibrid("mirror", "large", tmp_path / "mirror")
    with opened("large") as runner:
        rows = range(0, 40_000, 100)  # enough to fill the drive's queue
        expected = rows_from(runner, rows)
        sandbox.set_rules({large: {"hang": True}})
        for _ in range(2):
            assert (rows_from(runner, rows) == expected).all()
        assert sandbox.drive(tmp_path / "mirror")["healthy"]
        sandbox.set_rules({})


def test_a_read_that_fails_once_is_tried_again(sandbox, large):
    sandbox.serve_faulty("64M", {})
    with opened(large) as runner:
        expected = rows_from(runner, [5, 20_000])
        sandbox.set_rules({large: {"errno": errno.EIO, "nth": 1, "times": 1}})
        assert (rows_from(runner, [5, 20_000]) == expected).all()
    assert sandbox.rules.with_suffix(".struck").exists()


def _as_fp8(weights):
    for name in [name for name in weights if ".shard_" in name]:
        weights[name] = (weights[name] * 64).astype(ml_dtypes.float8_e4m3fn)
    weights[f"{TABLE}.weight_scale"] = np.array(1 / 64, ml_dtypes.bfloat16)


@pytest.mark.parametrize("is_fp8", [False, True], ids=["floats", "FP8"])
def test_pull_keeps_eight_bits_of_it_and_the_hashs_constants_exactly(sandbox, tmp_path, is_fp8):
    folder = tiny.write_model(tmp_path / "m", shards=3, edit=_as_fp8 if is_fp8 else None, **SMALL | tiny.WITH_HEAD)
    table = table_of(tiny.tensors(tiny.CONFIG | SMALL | tiny.WITH_HEAD))
    if is_fp8:
        expected = (table * 64).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) / 64
    else:
        expected = dequantize(quantize(table, Type.Q8_0), Type.Q8_0)
    sandbox.colibrid("pull", folder, "--name=pulled", "--quant=int8", "--compress")
    sandbox.colibrid("verify", "pulled")
    for model in ("pulled", folder)[: 1 + is_fp8]:
        with opened(model) as runner:
            # A value that lies halfway between two codes may be rounded either way.
            assert np.mean(rows_from(runner, range(len(table))) != expected) < 1e-4
            assert runner.engine.decoder.mtp
    assert np.median(np.abs(logits("pulled") - logits(folder))) < 0.05


def test_a_release_is_pulled_from_the_hub_a_shard_at_a_time(sandbox, tmp_path, hub):
    folder = tiny.write_model(tmp_path / "hub/acme/flash", shards=5, edit=_as_fp8, is_multimodal=True, **SMALL)
    assert "n-gram table" in sandbox.colibrid("pull", "acme/flash").stderr
    assert len([file for file in hub if file.endswith(".safetensors")]) == 5
    sandbox.colibrid("pull", folder, "--name=local")
    assert logits("flash").tobytes() == logits("local").tobytes()


@pytest.mark.usefixtures("hub")
def test_a_downloaded_gguf_has_the_checksums_of_its_table_at_once(sandbox, tmp_path, large):
    write_gguf(large, tmp_path / "hub/acme/flash/flash-F32.gguf")
    sandbox.colibrid("pull", "acme/flash:F32", "--name=flash")
    assert json.loads(sandbox.colibrid("inspect", "flash", "--json").stdout)["has_checksums"]
    sandbox.colibrid("verify", "flash")


def test_a_quantised_table_in_a_gguf_of_several_files(sandbox, tmp_path):
    folder = tiny.write_model(tmp_path / "m", **SMALL)
    expected = dequantize(quantize(table_of(tiny.tensors(tiny.CONFIG | SMALL)), Type.Q5_1), Type.Q5_1)
    with opened(write_gguf(folder, tmp_path / "m.gguf", Type.Q5_1, tensors_per_file=30)) as runner:
        np.testing.assert_allclose(rows_from(runner, range(len(expected))), expected, atol=1e-7)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x: x.pop(f"{TABLE}.shard_4.weight"), "shard_4.weight. Is one of them missing"),
        (lambda x: x.pop(f"{TABLE}.shard_11.weight"), "its hashes reach past them"),
        (lambda x: x.update({f"{TABLE}.shard_2.weight": np.ones((4, 3), np.float32)}), "one type and one width"),
        (lambda x: (_as_fp8(x), x.pop(f"{TABLE}.weight_scale")), "has no weight_scale"),
        (lambda x: x["model.layers.1.ple.ple_embedding.ngram_heads_vocab_sizes"].fill(0), "its hashes reach past"),
        (lambda x: x.update({"model.layers.1.ple.ple_embedding.layer_multipliers": np.ones(3, "f4")}), "should be I64"),
    ],
)
def test_a_table_that_is_not_whole_is_refused(sandbox, tmp_path, edit, message):
    with pytest.raises(ColibriError, match=message):
        colibri_client.load(tiny.write_model(tmp_path / "m", edit=edit, **SMALL))
