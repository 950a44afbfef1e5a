"""Files that mix the types with a codebook, and NVFP4 with its tensor scales."""

import itertools

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Type

import colibri_client
from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.errors import ColibriError
from colibrid.formats.gguf.reading import read_gguf
from tests.client.test_logits import logits_of
from tests.kernels.helpers import random_blocks, same_bits
from tests.support import tiny
from tests.support.gguf_files import write_gguf

IQ_TYPES = [Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S]
# Every expert is chosen, since rounded activations would flip a choice now and then.
QWEN = tiny.REFERENCES["qwen3"] | {"num_local_experts": 3, "num_experts_per_tok": 3}
QWEN |= {"hidden_size": 256, "moe_intermediate_size": 256}
GEMMA = tiny.REFERENCES["gemma4"] | {
    "hidden_size": 64,
    "moe_intermediate_size": 64,
    "num_experts": 3,
    "top_k_experts": 3,
}


def write_both(tmp_path, config, kinds, is_scaled=False):
    """A file of random blocks, and its twin of the float32 values that the `gguf` package gives them."""
    folder = tiny.write_model(tmp_path / "checkpoint", **config)
    part = "_exps" if config is GEMMA else "blk"  # its attention, with a scale of 1, would magnify the rounding
    decoded = {}

    def encode(tensors):
        tensors["blk.0.attn_k.k_scale"] = np.ones(1, np.float32)  # which is for KV state in FP8
        for (name, values), kind in zip(list(tensors.items()), itertools.cycle(kinds)):
            if (
                values.ndim < 2
                or "gate_inp" in name
                or part not in name
                or values.shape[-1] % GGML_QUANT_SIZES[kind][0]
            ):
                continue
            blocks = random_blocks(ENCODINGS[f"gguf-{kind.name.lower()}-v1"], values).reshape(*values.shape[:-1], -1)
            tensors[name] = (blocks, kind)
            decoded[name] = dequantize(blocks, kind)
            stem = name.removesuffix("weight")
            if is_scaled and stem + "scale" not in tensors:
                scales = np.geomspace(0.4, 1.7, np.prod(values.shape[:-2], dtype=int), dtype=np.float32)
                tensors |= {stem + "scale": scales, stem + "input_scale": 9 * scales}
                decoded[name] *= scales.reshape(*values.shape[:-2], 1, 1)

    path = write_gguf(folder, tmp_path / "m.gguf", edit=encode)
    return path, write_gguf(folder, tmp_path / "twin.gguf", edit=lambda tensors: tensors.update(decoded)), decoded


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    ("config", "kinds", "is_scaled"),
    [(QWEN, IQ_TYPES, False), (QWEN, [Type.NVFP4], True), (QWEN, [Type.NVFP4], False), (GEMMA, [Type.NVFP4], True)],
    ids=["iq", "nvfp4", "nvfp4-unscaled", "nvfp4-gemma"],
)
def test_it_computes_what_its_decoded_weights_do(sandbox, tmp_path, config, kinds, is_scaled):
    path, twin, decoded = write_both(tmp_path, config, kinds, is_scaled)
    found, expected = logits_of(path), logits_of(twin)
    assert 0 < np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)
    assert same_bits(found, logits_of(path, prefill_chunk=1, threads=1))
    with colibri_client.connect() as daemon:
        down = daemon.read_expert("m", 1, 2)["down"].to_float32()
    np.testing.assert_allclose(down, decoded["blk.1.ffn_down_exps.weight"][2], rtol=2e-7)
    sandbox.colibrid("verify", "m")


@pytest.mark.parametrize(("kind", "message"), [(Type.NVFP4, "should be 3 F32 values"), (Type.IQ2_S, "has the tensor")])
def test_a_tensor_scale_that_does_not_fit_is_refused(tmp_path, kind, message):
    def edit(tensors):
        name = "blk.0.ffn_up_exps.weight"
        blocks = random_blocks(ENCODINGS[f"gguf-{kind.name.lower()}-v1"], tensors[name]).reshape(3, 256, -1)
        tensors |= {name: (blocks, kind), "blk.0.ffn_up_exps.scale": np.ones(2, np.float32)}

    with pytest.raises(ColibriError, match=message):
        read_gguf(write_gguf(tiny.write_model(tmp_path / "checkpoint", **QWEN), tmp_path / "m.gguf", edit=edit))
