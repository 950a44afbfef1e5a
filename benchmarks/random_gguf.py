"""GGUF files with random weights and a made-up vocabulary, for timing."""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

_NOISE_BYTES = 61 << 20  # tensors are cut from this much noise, repeated
_SAMPLE_SHAPE = (4099, 32)  # a prime number of blocks, so that rows seldom repeat
END_TOKEN = 129


class Tensor(NamedTuple):
    name: str
    kind: Type
    shape: tuple[int, ...]
    deviation: float = 0  # of its values. With none, they are all `constant`
    constant: float = 1
    suffix: str = ".weight"


def _nbytes(tensor: Tensor) -> int:
    columns, block_bytes = gguf.GGML_QUANT_SIZES[tensor.kind]
    return int(np.prod(tensor.shape)) // columns * block_bytes


def _data(tensor: Tensor, noise: np.ndarray, random: np.random.Generator) -> np.ndarray:
    if tensor.kind == Type.F32:
        mean = 0 if tensor.deviation else tensor.constant
        return random.normal(mean, tensor.deviation, tensor.shape).astype(np.float32)
    if tensor.kind == Type.I32:  # a table that gives each token some different experts
        return random.random((tensor.shape[0], int(tensor.constant))).argsort()[:, : tensor.shape[1]].astype(np.int32)
    if tensor.kind not in (Type.Q4_K, Type.Q6_K):
        sample = gguf.quantize(random.normal(0, tensor.deviation, _SAMPLE_SHAPE).astype(np.float32), tensor.kind)
        return np.resize(sample, _nbytes(tensor))
    blocks = np.resize(noise[random.integers(len(noise) // 2) :][: _nbytes(tensor)], _nbytes(tensor))
    blocks = blocks.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.kind][1])
    if tensor.kind == Type.Q4_K:  # every scale and minimum is 32, and uniform codes have a deviation of 4.6
        blocks[:, :4] = (np.array([1, 7.5]) * tensor.deviation / (4.6 * 32)).astype(np.float16).view(np.uint8)
        blocks[:, 4:16] = [0xA0] * 8 + [0] * 4
    else:  # scales are 2 and -2 in turn, and the codes' deviation is 18.5
        blocks[:, 192:208] = np.array([2, -2] * 8, np.int8).view(np.uint8)
        blocks[:, 208:] = np.array([tensor.deviation / (18.5 * 2)], np.float16).view(np.uint8)
    return blocks


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Every token is ASCII, since llama-server fails on an answer that isn't UTF-8."""
    spare = iter(range(256, 512))  # byte-level BPE spells the bytes that don't print with these
    texts = [chr(byte if 33 <= byte < 127 else next(spare)) for byte in range(128)] + ["ab", "<|im_end|>"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(texts + [f"w{number}" for number in range(len(texts), size)])
    writer.add_token_types([gguf.TokenType.CONTROL if n == END_TOKEN else gguf.TokenType.NORMAL for n in range(size)])
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(END_TOKEN)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}")


def write_random(writer: gguf.GGUFWriter, path: Path, vocabulary: int, tensors: list[Tensor]) -> None:
    """`writer` has the model's keys."""
    _add_vocabulary(writer, vocabulary)
    for tensor in tensors:
        writer.add_tensor_info(
            tensor.name + tensor.suffix, tensor.shape, np.dtype(np.float32), _nbytes(tensor), tensor.kind
        )
    writer.write_header_to_file(draft := path.with_suffix(".partial"))
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    noise = random.integers(256, size=_NOISE_BYTES, dtype=np.uint8)
    for tensor in tensors:
        writer.write_tensor_data(_data(tensor, noise, random))
    writer.close()
    draft.replace(path)
