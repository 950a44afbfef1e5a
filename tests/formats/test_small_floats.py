"""FP8, FP4 and int4 checkpoints, served where they lie and as sources for `pull`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu

import colibri_client
from colibri_kernels.common.layout import zeros
from colibri_kernels.cpu import steps
from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.errors import ColibriError
from colibrid.convert import writer
from colibrid.convert.pull import pull
from colibrid.formats.folders import read_manifest
from tests.client.test_logits import logits_of
from tests.kernels.helpers import matrix, run, same_bits
from tests.support import tiny
from tests.support.containers import write_twin
from tests.support.small_floats import FORMS, SIZES, packed_config, write_quantised

DOWN = "model.layers.1.mlp.experts.2.down_proj"


@pytest.mark.parametrize("encoding", ["mxfp4-v1", "nvfp4-v1", "nvfp4-divided-v1", "mxfp8-v1"])
@given(rows=st.integers(1, 70), groups=st.integers(1, 20), seed=st.integers(0, 2**32 - 1))
def test_any_block_has_the_values_that_ml_dtypes_gives_it(pool, encoding, rows, groups, seed):
    random = np.random.default_rng(seed)
    shape = (rows, 32 * groups)
    is_nvfp4 = encoding.startswith("nvfp4")
    if encoding == "mxfp8-v1":
        packed = random.choice(np.setdiff1d(range(256), [127, 255]), shape).astype(np.uint8)
        codes = packed.view(float8_e4m3fn)
    else:
        packed = random.integers(256, size=(rows, 16 * groups), dtype=np.uint8)
        codes = np.stack([packed & 15, packed >> 4], axis=2).reshape(shape).view(float4_e2m1fn)
    finite = np.setdiff1d(range(255), [127] if is_nvfp4 else [])
    scale_bytes = random.choice(finite, (rows, groups * (1 + is_nvfp4))).astype(np.uint8)
    scales = scale_bytes.view(float8_e4m3fn if is_nvfp4 else float8_e8m0fnu).astype(np.float32)
    tensor_scale = random.lognormal(0, 5, int(is_nvfp4)).astype(np.float32)
    if is_nvfp4:
        scales = scales / tensor_scale if "divided" in encoding else scales * tensor_scale
    stored = np.frombuffer(packed.tobytes() + scale_bytes.tobytes() + tensor_scale.tobytes(), np.uint8)
    out = zeros(shape)
    run(pool, steps.embed, matrix(encoding, stored, shape), np.arange(rows), 1.0, out)
    with np.errstate(over="ignore"):
        expected = codes.astype(np.float32) * scales.repeat(16 if is_nvfp4 else 32, axis=1)
        np.testing.assert_array_equal(ENCODINGS[encoding].decode(stored, shape), expected)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.slow_variants
@pytest.mark.parametrize("form", FORMS)
def test_it_is_served_with_its_stored_values(sandbox, tmp_path, form):
    values = write_quantised(tmp_path / "m", form)
    expected = logits_of(write_twin(tmp_path / "twin", values, **SIZES))
    logits = logits_of(tmp_path / "m")
    # Four bits are multiplied by activations in int8. FP8 differs only by its float16 KV state.
    assert 0 < np.linalg.norm(logits - expected) < (0.03 if "4" in form else 0.002) * np.linalg.norm(expected)
    assert same_bits(logits_of("m", prefill_chunk=1, threads=1), logits)
    with colibri_client.connect() as daemon:
        expert = daemon.read_expert("m", 1, 2)
    assert list(expert) == ["gate", "up", "down"]
    for name, stored in expert.items():
        assert stored.encoding == FORMS[form][0]
        np.testing.assert_array_equal(stored.to_float32(), values[f"model.layers.1.mlp.experts.2.{name}_proj.weight"])
    sandbox.colibrid("verify", "m")


def test_gemmas_experts_may_lie_apart_as_quantised_ones_do(sandbox, tmp_path):
    def unstack(weights):
        for name in [name for name in weights if ".experts." in name]:
            stem, _, kinds = name.rpartition(".")
            kinds = kinds.split("_")[:-1]
            for index, matrices in enumerate(weights.pop(name)):
                for kind, values in zip(kinds, np.split(matrices, len(kinds)), strict=True):
                    weights[f"{stem}.{index}.{kind}_proj.weight"] = values

    stacked, apart = (tiny.write_model(tmp_path / str(bool(edit)), edit=edit, **tiny.GEMMA) for edit in (None, unstack))
    assert same_bits(logits_of(apart), logits_of(stacked))


@pytest.mark.parametrize("form", FORMS)
def test_pulling_it_gives_what_its_values_would(tmp_path, monkeypatch, form):
    monkeypatch.setattr(writer, "STRIP_VALUES", 1)  # so that each strip must find its own scales
    values = write_quantised(tmp_path / "m", form)
    pull(tmp_path / "m", "int8", tmp_path / "a")
    pull(write_twin(tmp_path / "twin", values, **SIZES), "int8", tmp_path / "b")
    shards = sorted(path.name for path in (tmp_path / "a").glob("*.safetensors"))
    assert len(shards) > 2
    for name in shards:
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@pytest.mark.parametrize(
    ("form", "last", "tensor"),
    [
        ("nvfp4", "weight_global_scale", None),
        ("nvfp4", "weight_global_scale", np.ones(2, np.float32)),
        ("nvfp4", "weight_zero_point", np.ones(1, np.float32)),
        ("modelopt-nvfp4", "pre_quant_scale", np.ones(288, np.float32)),
        ("modelopt-nvfp4", "weight_scale", None),
        ("mxfp4", "weight_scale", np.ones((160, 18), np.uint8)),
        ("int4", "weight_zero_point", np.ones((20, 9), np.int32)),
        ("int4", "weight_g_idx", np.ones(288, np.int32)),
        ("int4", "weight_packed", np.ones((160, 72), np.int32)),
        ("int4", "weight_scale", np.ones((160, 9), np.float16)),
        ("fp8-channel", "weight_scale", np.ones((1, 288), np.float32)),
        ("fp8-channel", "weight", np.ones((160, 288), np.float32)),
    ],
)
def test_tensors_that_we_would_misread_are_refused(tmp_path, form, last, tensor):
    def edit(weights):
        weights.pop(f"{DOWN}.{last}", None)
        weights |= {} if tensor is None else {f"{DOWN}.{last}": tensor}

    write_quantised(tmp_path, form, edit)
    with pytest.raises(ColibriError, match=f"{DOWN} in .* is quantised in a way that is not supported.*It has: "):
        read_manifest(tmp_path)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"format": "pack-quantized"}, "format"),
        (packed_config(num_bits=8), "num_bits"),
        (packed_config(symmetric=False), "symmetric"),
        (packed_config(actorder="group"), "actorder"),
        (packed_config(group_size=128), "group_size"),
        (packed_config(strategy="channel", group_size=None), "strategy"),
        (packed_config() | {"format": "naive-quantized"}, "type"),
        ({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ({"config_groups": {"a": {"weights": {"type": "int"}}}}, "type"),
        ({"config_groups": {"a": {"weights": {"block_structure": [100, 100]}}}}, "block_structure"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "gptq"}, "gptq"),
    ],
)
def test_a_config_that_gives_them_another_meaning_is_refused(tmp_path, options, named):
    write_quantised(tmp_path, "mxfp4", quantization_config=FORMS["mxfp4"][1] | options)
    with pytest.raises(ColibriError, match=f"{named}.*which is not supported. Use the unquantised"):
        read_manifest(tmp_path)


@pytest.mark.parametrize(("form", "last"), [("nvfp4", "weight_scale"), ("mxfp8", "weight"), ("mxfp4", "weight_scale")])
def test_a_nan_is_not_converted(tmp_path, form, last):
    def edit(weights):
        weights[f"{DOWN}.{last}"].view(np.uint8)[3, 3] = 255

    write_quantised(tmp_path / "m", form, edit)
    with pytest.raises(ColibriError, match="holds NaN"):
        pull(tmp_path / "m", "int8", tmp_path / "out")
