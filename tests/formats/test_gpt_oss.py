"""gpt-oss's MXFP4 experts keep their values, served in place or pulled."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import colibri_client
from colibri_kernels.quant.encodings import ENCODINGS
from tests.client.test_logits import logits_of
from tests.kernels.helpers import same_bits
from tests.support.gpt_oss import write_mxfp4


def values_of(model):
    with colibri_client.connect() as daemon:
        matrices = daemon.read_expert(model, 1, 3)
    return {
        name: (each.encoding, ENCODINGS[each.encoding].decode(np.frombuffer(each.data, np.uint8), each.shape))
        for name, each in matrices.items()
    }


def test_the_release_is_served_in_place_and_pulled_with_the_same_values(sandbox, tmp_path):
    released = write_mxfp4(tmp_path / "released")
    decoded = write_mxfp4(tmp_path / "decoded", is_decoded=True)
    assert "keep their values" in sandbox.colibrid("pull", released, "--name=pulled").stderr
    expected = logits_of(decoded)
    assert np.median(np.abs(logits_of(released) - expected)) < 0.02  # its activations are int8
    assert np.median(np.abs(logits_of("pulled") - expected)) < 0.05
    assert same_bits(logits_of(released, prefill_chunk=1), logits_of(released))
    floats, in_place, pulled = map(values_of, ("decoded", "released", "pulled"))
    assert (in_place["gate_up"][0], pulled["gate"][0]) == ("mxfp4-v1", "gguf-mxfp4-v1")
    both = floats["gate_up"][1]
    np.testing.assert_array_equal(in_place["gate_up"][1], both)
    for name, values in {"gate": both[::2], "up": both[1::2], "down": floats["down"][1]}.items():
        np.testing.assert_array_equal(pulled[name][1], values)


def test_it_can_be_pulled_to_int8_too(sandbox, tmp_path):
    sandbox.colibrid("pull", write_mxfp4(tmp_path / "released"), "--quant=int8", "--name=pulled")
    expected = logits_of(write_mxfp4(tmp_path / "decoded", is_decoded=True))
    assert np.median(np.abs(logits_of("pulled") - expected)) < 0.05


@pytest.mark.parametrize("scales", [None, np.zeros((5, 64, 2), np.uint8)])
def test_experts_without_their_scales_are_refused(sandbox, tmp_path, scales):
    folder = write_mxfp4(tmp_path / "m")
    weights = load_file(folder / "model.safetensors") | {"model.layers.1.mlp.experts.down_proj_scales": scales}
    save_file({name: each for name, each in weights.items() if each is not None}, folder / "model.safetensors")
    assert "model.layers.1.mlp.experts.down_proj in" in sandbox.colibrid("add", folder, code=1).stderr
