"""`add --indexer` gives a container the indexer that it lacks."""

import shutil

import numpy as np
import pytest

from colibri_client import ColibriError
from colibrid.convert.indexer import take_indexer
from colibrid.formats.folders import read_manifest
from colibrid.formats.indexer import with_indexer
from tests.client.test_logits import logits_of
from tests.kernels.helpers import same_bits
from tests.support import tiny
from tests.support.containers import FP8, write_container, write_fp8


def int8(_):
    return "int8-row-v1"


@pytest.fixture
def bare(tmp_path):
    write_container(tmp_path / "bare", int8, keep=lambda name: "indexer" not in name)
    return tmp_path / "bare"


@pytest.mark.slow
def test_with_its_indexer_a_container_is_the_whole_model_and_stays_so(sandbox, tmp_path, bare):
    write_container(whole := tmp_path / "whole", int8)
    expected = logits_of(whole)
    sandbox.colibrid("mirror", bare, tmp_path / "mirror", "--compress")
    files = sorted(bare.iterdir())
    sandbox.colibrid("add", bare, "--indexer", whole)
    shutil.rmtree(whole)
    assert same_bits(logits_of("bare"), expected)
    assert (sandbox.colibrid("verify", "bare").stdout.count(": ok"), sorted(bare.iterdir())) == (2, files)
    sandbox.colibrid("stop")
    shutil.rmtree(sandbox.home / "state/index")
    assert same_bits(logits_of(bare), expected)
    moved = bare.rename(tmp_path / "moved")
    assert same_bits(logits_of(moved), expected)

    [file] = (sandbox.home / "indexers").iterdir()
    sandbox.unload("bare")
    for offset in (file.stat().st_size - 1, 100):
        tiny.flip_byte(file, offset)
        with pytest.raises(ColibriError, match=f"{file}.*damaged.*add {moved} --indexer"):
            logits_of("bare")
    write_container(whole, int8)
    sandbox.colibrid("add", moved, "--indexer", whole)
    assert same_bits(logits_of("bare"), expected)
    sandbox.colibrid("rm", "bare")
    assert not file.exists()


def test_only_the_indexers_own_bytes_come_from_the_hub(sandbox, tmp_path, hub, bare):
    write_fp8(tmp_path / "hub/acme/glm", shards=5, **tiny.GLM)
    sandbox.colibrid("add", bare, "--indexer=acme/glm")
    [file] = (sandbox.home / "indexers").iterdir()
    assert (hub, file.stat().st_size < 100_000) == ([], True)
    write_container(tmp_path / "whole", lambda name: FP8 if "indexer" in name else "int8-row-v1")
    assert same_bits(logits_of("bare"), logits_of(tmp_path / "whole"))


def test_scales_of_16_bits_keep_their_type(tmp_path, bare):
    write_fp8(tmp_path / "source", scale_type=np.float16, **tiny.GLM)
    name, manifest = "model.layers.0.self_attn.indexer.wk.weight.scales", read_manifest(bare)
    file, _ = take_indexer(manifest, str(tmp_path / "source"), tmp_path / "indexers")
    ours, theirs = with_indexer(manifest, file).dense[name], read_manifest(tmp_path / "source").dense[name]
    expected = np.fromfile(tmp_path / "source" / theirs.file, np.float16, 1, offset=theirs.offset)
    assert np.fromfile(file, np.float16, 1, offset=ours.offset) == expected
    assert with_indexer(manifest, file).dense[name.removesuffix(".scales")].encoding == "fp8-e4m3-b128-f16-v1"


def test_the_shards_that_hold_the_indexer_are_enough(tmp_path, bare):
    source = tiny.write_model(tmp_path / "source", shards=60, in_order=True, **tiny.GLM)
    wanted = {name: tensor for name, tensor in read_manifest(source).dense.items() if "indexer" in name}
    needed = {tensor.file for tensor in wanted.values()}
    for shard in source.glob("*.safetensors"):
        if shard.name not in needed:
            shard.unlink()
    manifest = read_manifest(bare)
    file, _ = take_indexer(manifest, str(source), tmp_path / "indexers")
    added = with_indexer(manifest, file).dense
    for name, tensor in wanted.items():
        expected = (source / tensor.file).read_bytes()[tensor.offset :][: tensor.nbytes]
        assert file.read_bytes()[added[name].offset :][: added[name].nbytes] == expected
    (source / min(needed)).unlink()
    with pytest.raises(ColibriError, match=f"lacks {min(needed)}"):
        take_indexer(manifest, str(source), tmp_path / "indexers")


def test_a_source_or_a_model_that_does_not_fit_is_refused(tmp_path, bare, small):
    whole = tiny.write_model(tmp_path / "whole", **tiny.GLM)
    for model, source, cause in [
        (bare, tiny.write_model(tmp_path / "tuned", seed=1, **tiny.GLM), "was not made from"),
        (bare, bare, "has no indexer either"),
        (bare, small, "is not a GLM-5 model"),
        (bare, tmp_path / "absent", "is neither"),
        (whole, whole, "has its own indexer"),
        (small, whole, "only GLM-5 models"),
    ]:
        with pytest.raises(ColibriError, match=cause):
            take_indexer(read_manifest(model), str(source), tmp_path / "indexers")
