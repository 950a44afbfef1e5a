"""A checkpoint as a GGUF that llama.cpp itself has quantised."""

import ctypes
from pathlib import Path

from gguf import GGMLQuantizationType

from benchmarks.contenders import quiet_llama
from tests.support.gguf_files import write_gguf


def write_quantised(checkpoint: Path, target: Path, quant: str) -> None:
    llama, partial = quiet_llama(), target.with_suffix(".partial")
    unquantised = write_gguf(checkpoint, target.with_suffix(".f16"), GGMLQuantizationType.F16)
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quant}")
    if llama.llama_model_quantize(bytes(unquantised), bytes(partial), ctypes.byref(parameters)):
        raise RuntimeError("llama.cpp could not quantise the model")
    unquantised.unlink()
    partial.rename(target)
