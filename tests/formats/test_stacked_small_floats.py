"""Stacks of experts in NVFP4 and MXFP8, as Inkling 2 has them. gpt-oss stands in, since it interleaves them too."""

import json

import numpy as np
import pytest

import colibri_client
from colibrid.common.errors import ColibriError
from colibrid.convert import writer
from colibrid.convert.pull import pull
from colibrid.formats.families import FAMILIES
from colibrid.formats.folders import read_manifest
from tests.client.test_logits import logits_of
from tests.kernels.helpers import same_bits
from tests.support.gpt_oss import write_stacks

STACK = "model.layers.0.mlp.experts.down_proj"


def expert_of(model, layer, index=3):
    with colibri_client.connect() as daemon:
        return daemon.read_expert(model, layer, index)


def test_they_are_served_in_place_with_their_values(sandbox, tmp_path):
    released, decoded = write_stacks(tmp_path / "released"), write_stacks(tmp_path / "decoded", is_decoded=True)
    logits = logits_of(released)
    assert np.median(np.abs(logits - logits_of(decoded))) < 0.02  # NVFP4's activations are int8
    assert same_bits(logits_of(released, prefill_chunk=1, threads=1), logits)
    for layer, encoding in enumerate(["nvfp4-ratio-v1", "mxfp8-v1"]):
        expected = expert_of("decoded", layer)
        for name, matrix in expert_of("released", layer).items():
            assert matrix.encoding == encoding
            np.testing.assert_array_equal(matrix.to_float32(), expected[name].to_float32())
    sandbox.colibrid("verify", "released")


@pytest.mark.parametrize("flags", [[], ["--compress"]])
def test_nvfp4_keeps_its_values_when_it_is_pulled(sandbox, tmp_path, flags):
    def flip_signs(weights):
        weights[f"{STACK}_scale"].view(np.uint8)[:, ::3] ^= 128

    released = write_stacks(tmp_path / "released", edit=flip_signs)
    assert "keep their values" in sandbox.colibrid("pull", released, "--name=pulled", *flags).stderr
    assert np.median(np.abs(logits_of("pulled") - logits_of(released))) < 0.1
    both, down = (each.to_float32() for each in expert_of("released", 0).values())
    for matrix, values in zip(expert_of("pulled", 0).values(), (both[::2], both[1::2], down), strict=True):
        assert matrix.encoding == "gguf-nvfp4-scaled-v1"
        np.testing.assert_array_equal(matrix.to_float32(), values)
    assert expert_of("pulled", 1)["up"].encoding == "int8-tile-v1"
    sandbox.colibrid("verify", "pulled")


@pytest.mark.parametrize(("quant", "version"), [("int4", 2), ("int8", 1)])
def test_only_a_model_with_tensor_scales_needs_the_newer_format(tmp_path, quant, version):
    pull(write_stacks(tmp_path / "m"), quant, tmp_path / "out")
    assert json.loads((tmp_path / "out/colibrid.json").read_text())["format"] == version


def test_rows_that_do_not_fill_ggufs_blocks_are_rounded(sandbox, tmp_path):
    released = write_stacks(tmp_path / "released", intermediate_size=96)
    sandbox.colibrid("pull", released, "--name=pulled")
    assert [each.encoding for each in expert_of("pulled", 0).values()][1:] == ["gguf-nvfp4-scaled-v1", "int4-tile-v1"]
    assert np.median(np.abs(logits_of("pulled") - logits_of(released))) < 0.15


def test_pulling_them_to_int8_gives_what_their_values_would(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "STRIP_VALUES", 1)  # so that each strip must find its own scales
    sizes = {"intermediate_size": 160}
    pull(write_stacks(tmp_path / "released", **sizes), "int8", tmp_path / "a")
    pull(write_stacks(tmp_path / "decoded", is_decoded=True, **sizes), "int8", tmp_path / "b")

    def untranspose(weights):
        for name in [name for name in weights if name.endswith("_proj")]:
            weights[name] = np.ascontiguousarray(weights[name].swapaxes(1, 2))

    monkeypatch.setitem(FAMILIES, "gpt_oss", FAMILIES["gpt_oss"]._replace(has_transposed_experts=False))
    pull(write_stacks(tmp_path / "by-row", is_decoded=True, edit=untranspose, **sizes), "int8", tmp_path / "c")
    for name in ("experts-000.safetensors", "experts-001.safetensors"):
        assert len({(tmp_path / each / name).read_bytes() for each in "abc"}) == 1


@pytest.mark.parametrize("shape", [(), (5,)])
def test_a_denominator_may_be_a_scalar_or_by_expert(tmp_path, shape):
    def rescale(weights):
        gains = np.float32(2) ** np.arange(1, 6, dtype=np.float32) if shape else np.float32(2)
        weights[f"{STACK}_amax"] *= gains
        name = f"{STACK}_outer_scale_denominator"
        weights[name] = np.asarray(weights[name][0] * gains)

    pull(write_stacks(tmp_path / "usual"), "int4", tmp_path / "a")
    pull(write_stacks(tmp_path / "rescaled", edit=rescale), "int4", tmp_path / "b")
    assert len({(tmp_path / each / "experts-000.safetensors").read_bytes() for each in "ab"}) == 1


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (f"{STACK}_amax", None),
        (f"{STACK}_amax", np.ones(1, np.float32)),
        (f"{STACK}_outer_scale_denominator", np.ones(2, np.float32)),
        (f"{STACK}_outer_scale_denominator", np.ones(1, np.float16)),
        (f"{STACK}_scale", np.ones((5, 64, 8), np.uint8)),
        (STACK, np.ones((5, 64, 128), np.float32)),
        ("model.layers.1.mlp.experts.down_proj_scale", np.ones((5, 2, 4), np.uint8)),
        ("model.layers.1.mlp.experts.down_proj_amax", np.ones(5, np.float32)),
    ],
)
def test_tensors_that_we_would_misread_are_refused(tmp_path, name, tensor):
    def edit(weights):
        weights.pop(name, None)
        weights |= {} if tensor is None else {name: tensor}

    with pytest.raises(ColibriError, match=r"down_proj in .* is quantised in a way .*It has: down"):
        read_manifest(write_stacks(tmp_path, edit=edit))


@pytest.mark.parametrize("quant", ["int4", "int8"])
@pytest.mark.parametrize(("last", "value"), [("scale", np.nan), ("amax", np.inf), ("outer_scale_denominator", 0)])
def test_a_scale_that_is_not_finite_is_not_converted(tmp_path, quant, last, value):
    def edit(weights):
        weights[f"{STACK}_{last}"].flat[0] = value

    with pytest.raises(ColibriError, match="holds NaN"):
        pull(write_stacks(tmp_path / "m", edit=edit), quant, tmp_path / "out")
