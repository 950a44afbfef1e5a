"""A checkpoint at its full size, which takes almost no disk: most of its tensors are holes."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.glm import Shape, Stored
from colibrid.formats.safetensors import ITEM_BYTES, Entry, encode_header

_SHARD_BYTES = 1_400_000_000
_ITEM_BYTES = ITEM_BYTES | {"I64": 8}
_DECIDING = (".gate.weight", "embed_tokens.weight", "embed.weight", "head.weight")


def contents(name: str, shape: Shape, random: np.random.Generator) -> bytes:
    """BF16 values for what decides which experts are read, and which tokens come out."""
    if name.endswith(_DECIDING):
        return (random.integers(1 << 16, size=shape, dtype=np.uint16) & 0x807F | 0x3C80).tobytes()  # about 0.02
    return np.full(shape, 0x3F80, np.uint16).tobytes() if name.endswith("norm.weight") else b""  # ones


def write(
    folder: Path,
    config: dict[str, Any],
    stored: Stored,
    tokenizer: Path,
    contents_of: Callable[[str, Shape, np.random.Generator], bytes] = contents,
) -> None:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(tokenizer, folder / "tokenizer.json")
    random = np.random.default_rng(0)
    shards: list[dict[str, Entry]] = []
    end = _SHARD_BYTES
    for name, (dtype, shape) in stored.items():
        if end >= _SHARD_BYTES:
            shards.append({})
            end = 0
        shards[-1][name] = Entry(dtype, shape, (end, end + math.prod(shape) * _ITEM_BYTES[dtype]))
        _, end = shards[-1][name].data_offsets
    for number, entries in enumerate(shards, 1):
        with (folder / f"model-{number:05}-of-{len(shards):05}.safetensors").open("wb") as file:
            header_bytes = file.write(encode_header(entries, {}, 8))
            file.truncate(header_bytes + max(entry.data_offsets[1] for entry in entries.values()))
            for name, entry in entries.items():
                file.seek(header_bytes + entry.data_offsets[0])
                file.write(contents_of(name, entry.shape, random))
