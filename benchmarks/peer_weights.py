"""A checkpoint as a GGUF that llama.cpp itself has quantised."""

import ctypes
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader

from benchmarks.contenders import quiet_llama
from tests.support.gguf_files import write_gguf


def _mean_squares(path: Path) -> dict[bytes, np.ndarray]:
    """What llama.cpp's quantiser takes of an importance matrix. An expert that no token chose gets ones."""
    tensors = {tensor.name: tensor.data for tensor in GGUFReader(path).tensors}
    found = {}
    for name in [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]:
        counts = tensors[f"{name}.counts"].reshape(-1, 1)
        sums = tensors[f"{name}.in_sum2"].reshape(len(counts), -1)
        found[name.encode()] = np.where(counts > 0, sums / np.maximum(counts, 1), 1).astype(np.float32)
    return found


def write_quantised(checkpoint: Path, target: Path, quant: str, importance: Path | None = None) -> None:
    llama = quiet_llama()
    partial = target.with_suffix(".partial")
    unquantised = write_gguf(checkpoint, target.with_suffix(".f16"), GGMLQuantizationType.F16)
    parameters = llama.llama_model_quantize_default_params()
    if quant == "NVFP4":  # it has no preset, so the layers' matrices are named
        parameters.ftype = llama.LLAMA_FTYPE_MOSTLY_Q4_0
        parameters.tt_overrides = (llama.llama_model_tensor_override * 2)((rb"blk\..*", GGMLQuantizationType.NVFP4))
    else:
        parameters.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quant}")
    if importance:
        squares = _mean_squares(importance)
        floats = ctypes.POINTER(ctypes.c_float)
        entries = [(name, values.ctypes.data_as(floats), values.size) for name, values in squares.items()]
        parameters.imatrix = (llama.llama_model_imatrix_data * (len(entries) + 1))(*entries)  # the last is empty
    if llama.llama_model_quantize(bytes(unquantised), bytes(partial), ctypes.byref(parameters)):
        raise RuntimeError("llama.cpp could not quantise the model")
    unquantised.unlink()
    partial.rename(target)


def write_decoded(source: Path, target: Path) -> None:
    """A quantised file's weights as F16, by llama.cpp's own decoders."""
    llama = quiet_llama()
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = llama.LLAMA_FTYPE_MOSTLY_F16
    parameters.allow_requantize = parameters.pure = True
    if llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(parameters)):
        raise RuntimeError("llama.cpp could not decode the model")
