"""An encoding's row is all that the daemon and a client need to serve it."""

import subprocess
import sys

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGUFReader, dequantize, quantize
from gguf import GGMLQuantizationType as Type

import colibri_client
from colibri_kernels.quant.encodings import ENCODINGS
from tests.support import tiny
from tests.support.gguf_files import write_gguf


def logits(model, **options):
    with colibri_client.load(model, **options) as loaded:
        return loaded.logits(tiny.TOKENS)


@pytest.mark.parametrize("name", [name for name, encoding in ENCODINGS.items() if encoding.gguf_type not in (None, 42)])
def test_a_row_has_the_gguf_packages_name_and_size_for_its_number(name):
    """Q2_0, number 42, is newer than the package. `make test-peer` holds it to llama.cpp's own."""
    encoding = ENCODINGS[name]
    kind = Type(encoding.gguf_type)
    assert (encoding.kernels, encoding.unit) == (kind.name.lower(), GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("kind", [Type.Q4_1, Type.Q5_1], ids=lambda kind: kind.name)
def test_a_model_with_added_minimums_computes_what_its_decoded_weights_do(sandbox, tmp_path, small, kind):
    path = write_gguf(small, tmp_path / "m.gguf", kind)
    stored = {tensor.name: tensor for tensor in GGUFReader(path).tensors}

    def round_as_stored(tensors):
        for name, values in tensors.items():
            tensor_type = stored[name].tensor_type
            tensors[name] = dequantize(quantize(np.ascontiguousarray(values, np.float32), tensor_type), tensor_type)

    found = logits(path)
    expected = logits(write_gguf(small, tmp_path / "decoded.gguf", edit=round_as_stored))
    # Only the activations' rounding to int8 is left, which now and then changes a token's experts.
    assert np.median(np.abs(found - expected)) < 0.03 * expected.std()
    assert found.tobytes() == logits(path, prefill_chunk=1, threads=1).tobytes()
    assert sandbox.model_status("m")["quant"] == kind.name
    with colibri_client.connect() as daemon:
        up = daemon.read_expert("m", 1, 5)["up"].to_float32()
    assert (up == dequantize(stored["blk.1.ffn_up_exps.weight"].data[5], kind)).all()


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("colibrid.server.service", {"llvmlite", "numba"}), ("colibrid.cli.main", {"llvmlite", "numba", "numpy"})],
)
def test_the_table_brings_no_compiler_into_the_daemon(module, unwanted):
    script = f"import sys, {module}; print(*sys.modules)"
    assert not unwanted & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
