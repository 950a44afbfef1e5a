"""The CPU's kernels, as libraries of object code that are linked into this process."""

import functools
from pathlib import Path

import llvmlite.binding as llvm

from colibri_kernels.common.code_cache import Signatures, cache_path, load_compiled
from colibri_kernels.cpu.backends import Backend, choose_backend

# The modules in `native` that are compiled together. Nobody waits for code that their models don't need.
LIBRARIES = {
    "core": (
        "scheduler",
        "rows",
        "linear",
        "routing",
        "experts",
        "float_encodings",
        "int4",
        "int8",
        "softmax",
        "attention",
        "latent",
        "row_attention",
        "indexer",
    ),
    "recurrent": ("recurrent",),
    "sparse": ("sparse",),
    "compressed": ("compressing", "compressed_attention", "grouped_linear"),
    "streams": ("streams", "sinkhorn_streams"),
    "block_residuals": ("block_residuals",),
    "clipping": ("clipping",),
    "gelu": ("gelu",),
    "images": ("images",),
    "transposed": ("transposed",),
    "int3": ("int3",),
    "containers": ("row_encodings",),
    "gguf": ("gguf_encodings",),
    "iq": ("iq_encodings",),
    "fp4_fp8": ("fp4_fp8_encodings",),
    "gpu": ("hand_off",),
}
_SOURCES = ("cpu/native", "cpu/backends.py", "cpu/library.py")


class Kernels:
    """Object code, linked into this process."""

    def __init__(self, signatures: Signatures, code: bytes) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine()
        self.signatures = signatures
        # llvmlite's memory manager keeps code and constants together. LLVM's own may put a whole model between them.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.addresses: dict[str, int] = {name: self._engine.get_function_address(name) for name in signatures}


def library_path(backend: Backend, library: str = "core") -> Path:
    return cache_path(f"{backend.name}-{library}", f"{backend.machine} {llvm.llvm_version_info}", _SOURCES)


@functools.cache
def load_library(library: str) -> Kernels:
    backend = choose_backend()
    builder = ["colibri_kernels.cpu.native.build", backend.name, library]
    return Kernels(*load_compiled(library_path(backend, library), f"{library} kernels for {backend.name}", builder))


def load_kernels() -> Kernels:
    return load_library("core")
