"""Pack-quantized int4, as Kimi K2-Thinking has it, keeps its values in a pull. test_small_floats.py serves it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import colibri_client
from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.errors import ColibriError
from colibrid.convert.pull import pull
from colibrid.convert.repacking import int4_tiles
from colibrid.formats.folders import read_manifest
from tests.client.test_logits import logits_of
from tests.support import tiny
from tests.support.small_floats import packed_config, quantise_int4, write_quantised

TILES = ENCODINGS["int4-tile-v1"]


@given(rows=st.integers(1, 70), groups=st.integers(1, 9), seed=st.integers(0, 2**32 - 1))
def test_its_tiles_hold_the_same_values(rows, groups, seed):
    shape = (rows, 32 * groups)
    words, scales, _, values = quantise_int4(np.random.default_rng(seed).standard_normal(shape))
    tiles = np.frombuffer(int4_tiles(words.view(np.uint8), scales.astype(np.float16)), np.uint8)
    np.testing.assert_array_equal(TILES.decode(tiles, shape), values)


def test_kimis_experts_keep_their_values_from_the_hub(sandbox, hub, tmp_path):
    values = {}

    def quantise(weights):
        for name in [name for name in weights if ".experts." in name]:
            *stored, values[name] = quantise_int4(weights.pop(name))
            weights |= dict(zip((f"{name}_packed", f"{name}_scale", f"{name}_shape"), stored, strict=True))

    sizes = tiny.REFERENCES["deepseek"] | {"model_type": "kimi_k2", "hidden_size": 64, "moe_intermediate_size": 96}
    folder = tmp_path / "hub/acme/Kimi"
    tiny.write_model(folder, edit=quantise, shards=3, **sizes, quantization_config=packed_config())
    assert "keep their values" in sandbox.colibrid("pull", "acme/Kimi", "--name=pulled").stderr
    assert np.median(np.abs(logits_of("pulled") - logits_of(folder))) < 0.05  # its attention is int8
    with colibri_client.connect() as daemon:
        expert = daemon.read_expert("pulled", 1, 2)
    for name, stored in expert.items():
        assert stored.encoding == "int4-tile-v1"
        np.testing.assert_array_equal(stored.to_float32(), values[f"model.layers.1.mlp.experts.2.{name}_proj.weight"])


def test_attention_keeps_its_values_too_where_the_preset_says_int4(tmp_path):
    name = "model.layers.1.self_attn.o_proj.weight"
    values = write_quantised(tmp_path / "m", "int4")
    pull(tmp_path / "m", "int4", tmp_path / "out")
    tensor = read_manifest(tmp_path / "out").dense[name]
    stored = np.fromfile(tmp_path / "out" / tensor.file, np.uint8, tensor.nbytes, offset=tensor.offset)
    np.testing.assert_array_equal(TILES.decode(stored, tensor.shape), values[name])


@pytest.mark.parametrize("scale", [np.nan, 1e5])
def test_a_scale_that_float16_lacks_is_not_converted(tmp_path, scale):
    def edit(weights):
        weights["model.layers.1.mlp.experts.2.down_proj.weight_scale"][3, 3] = bfloat16(scale)

    write_quantised(tmp_path / "m", "int4", edit)
    with pytest.raises(ColibriError, match="holds NaN, infinite or huge"):
        pull(tmp_path / "m", "int4", tmp_path / "out")
