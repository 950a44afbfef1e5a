"""Granite with each expert's hidden units repeated: the same function and routing, with experts as large as GLM-5.2's.

The down matrix's scales are divided by the number of repeats, which rounds them a little.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import gguf
import msgspec
import numpy as np

from colibri_kernels.common.layout import PANEL
from colibri_kernels.quant.encodings import INT4_TILE_BYTES, SCALE_BYTES
from colibrid.common.durable import write_durably
from colibrid.convert.finalising import finalise
from colibrid.convert.plan import PlannedTensor, plan_shards
from colibrid.convert.presets import PRESETS
from colibrid.formats.converted import read_converted, read_metadata
from colibrid.formats.folders import read_documents

REPEATS = 24
_Q4_0_BLOCK_BYTES = 18  # a float16 scale, and then the codes


def widen_ours(source: Path, target: Path) -> None:
    manifest = read_converted(source)
    metadata = read_metadata(source)
    for expert in manifest.experts:
        for name, tensor in expert.matrices.items():
            rows, columns = tensor.shape
            shape = (rows, columns * REPEATS) if name == "down" else (rows * REPEATS, columns)
            expert.matrices[name] = msgspec.structs.replace(tensor, shape=shape, encoding="f32")
    # The plan takes only weights that could be quantised. Their bytes are copied here, as they are.
    manifest.dense = {name: msgspec.structs.replace(each, encoding="f32") for name, each in manifest.dense.items()}

    def bytes_of(planned: PlannedTensor) -> Iterator[bytes | memoryview]:
        tensor = planned.source
        data = np.fromfile(source / tensor.file, np.uint8, tensor.nbytes, offset=tensor.offset)
        if planned.name.endswith(".down"):
            data.reshape(-1, INT4_TILE_BYTES)[:, -SCALE_BYTES:].view(np.float16)[:] /= REPEATS
            data = data.reshape(tensor.shape[0] // PANEL, -1)
        yield np.tile(data, planned.nbytes // tensor.nbytes).data
        yield bytes(planned.padding)

    target.mkdir(exist_ok=True)
    for shard in plan_shards(manifest, PRESETS[metadata.quant]).all:
        write_durably(
            target / shard.file, [shard.header, *(part for each in shard.contents for part in bytes_of(each))]
        )
    for name in metadata.documents:
        shutil.copy(source / name, target)
    config = json.loads((source / "config.json").read_text())
    config["intermediate_size"] *= REPEATS
    (target / "config.json").write_text(json.dumps(config))
    finalise(target, metadata, read_documents(target))


def widen_gguf(source: Path, target: Path) -> None:
    reader = gguf.GGUFReader(source)
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "granitemoe")
    for key, field in reader.fields.items():
        if key.startswith("granitemoe."):
            scale = REPEATS if key == "granitemoe.feed_forward_length" else 1
            writer.add_key_value(key, field.contents() * scale, field.types[0])
    writer.add_tokenizer_model("none")  # it is fed token ids
    repeats = {
        tensor.name: {"gate": (1, REPEATS, 1), "up": (1, REPEATS, 1), "down": (1, 1, REPEATS)}[
            tensor.name.split("_")[1]
        ]
        for tensor in reader.tensors
        if tensor.name.endswith("_exps.weight")
    }
    for tensor in reader.tensors:
        times = repeats.get(tensor.name, 1)
        shape = np.multiply(tensor.data.shape, times).tolist()
        nbytes = int(tensor.n_bytes * np.prod(times))
        writer.add_tensor_info(tensor.name, shape, tensor.data.dtype, nbytes, tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in reader.tensors:
        data = tensor.data.copy()
        if "ffn_down_exps" in tensor.name:
            data.reshape(-1, _Q4_0_BLOCK_BYTES)[:, :2].view(np.float16)[:] /= REPEATS
        writer.write_tensor_data(np.tile(data, repeats.get(tensor.name, 1)))
    writer.close()
    partial.rename(target)
