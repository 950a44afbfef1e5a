"""Files that llama.cpp's converter wrote with --fuse-qkv."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from colibrid.common.errors import ColibriError
from colibrid.formats.gguf.reading import read_gguf
from tests.gguf_models.test_families import MODELS, logits
from tests.support import tiny
from tests.support.gguf_files import write_gguf


def fuse(tensors, kinds=("weight", "bias")):
    for name in [name for name in tensors if ".attn_v." in name and name.endswith(kinds)]:
        parts = [tensors.pop(name.replace("attn_v", f"attn_{each}")) for each in "qkv"]
        tensors[name.replace("attn_v", "attn_qkv")] = np.concatenate(parts)


@pytest.mark.slow_variants
@pytest.mark.parametrize(
    "name", ["glm4", "f32", "mixtral", "olmoe", "qwen3", "gemma4", "llama", "qwen2", "qwen3-dense"]
)
def test_fusing_changes_no_bit(sandbox, tmp_path, name):
    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS[name])
    fused = write_gguf(folder, tmp_path / "fused.gguf", Type.Q4_0, edit=fuse, tensors_per_file=7)
    assert logits(fused).tobytes() == logits(write_gguf(folder, tmp_path / "m.gguf", Type.Q4_0)).tobytes()


def test_biases_may_stay_apart(tmp_path):
    def contents(path):
        data = path.read_bytes()
        return {name: (x.shape, data[x.offset : x.offset + x.nbytes]) for name, x in read_gguf(path).dense.items()}

    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS["qwen2"])
    fused = write_gguf(folder, tmp_path / "fused.gguf", Type.Q8_0, edit=lambda tensors: fuse(tensors, "weight"))
    assert contents(fused) == contents(write_gguf(folder, tmp_path / "m.gguf", Type.Q8_0))


@pytest.mark.parametrize(
    ("name", "tensor", "shape", "cause"),
    [
        ("f32", "attn_qkv", (127, 64), "not 64 rows of queries"),
        ("f32", "attn_qkv", (64, 64), "not 64 rows of queries"),
        ("f32", "attn_qkv", (128,), "not 64 rows of queries"),
        ("f32", "attn_k", (32, 64), "has both blk.0.attn_qkv.weight and blk.0.attn_k.weight"),
        ("deepseek", "attn_qkv", (256, 64), "attn_qkv.weight, which is not supported for deepseek2"),
    ],
)
def test_a_tensor_that_cannot_be_split_is_refused(tmp_path, name, tensor, shape, cause):
    def spoil(tensors):
        fuse(tensors)
        tensors[f"blk.0.{tensor}.weight"] = np.ones(shape)

    folder = tiny.write_model(tmp_path / "checkpoint", **MODELS[name])
    with pytest.raises(ColibriError, match=cause):
        read_gguf(write_gguf(folder, tmp_path / "m.gguf", edit=spoil))
