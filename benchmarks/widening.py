"""Granite with each expert's hidden units repeated: the same function and routing, with experts as large as GLM-5.2's.

The down matrix's scales are divided by the number of repeats, which rounds them a little.
"""

from pathlib import Path

import gguf
import numpy as np

REPEATS = 24
_Q4_0_BLOCK_BYTES = 18  # a float16 scale, and then the codes


def widen_gguf(source: Path, target: Path) -> None:
    reader = gguf.GGUFReader(source)
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "granitemoe")
    for key, field in reader.fields.items():
        if key == "granitemoe.feed_forward_length":
            writer.add_key_value(key, field.contents() * REPEATS, field.types[0])
        elif key.startswith(("granitemoe.", "tokenizer.")):
            writer.add_key_value(key, field.contents(), *field.types)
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
