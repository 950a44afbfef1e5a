"""Compile a library for one back end: `python -m colibri_kernels.cpu.native.build BACKEND LIBRARY FILE [--listing]`.

Numba lowers the source to LLVM IR. We link in the back end's intrinsics, optimise for its CPU, which needn't be this
one, and write object code that depends on the C library alone. `--listing` puts its assembly beside it, as `.s`.
"""

import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from colibri_kernels.common.code_cache import write_cached
from colibri_kernels.cpu.backends import BACKENDS, Backend
from colibri_kernels.cpu.library import LIBRARIES

C_FUNCTIONS = {"syscall", "sched_yield", "clock_gettime"}
MAX_PROCESSES = 8  # each compiles the shared helpers again, and takes 200 MB


def _lower(name: str) -> tuple[str, str]:
    from colibri_kernels.cpu.native import entry, language

    return entry.lower(language.EXPORTS[name])


def _lower_exports(backend: Backend, library: str) -> tuple[dict[str, list[str]], Any]:
    # Both are read on import. Numba's own machine code is never run, so it shouldn't spend time on it.
    for name in [name for name in os.environ if name.startswith("NUMBA_")]:
        del os.environ[name]
    os.environ |= {"COLIBRI_SIMD": backend.name, "NUMBA_OPT": "0", "NUMBA_CPU_NAME": "generic"}
    from colibri_kernels.cpu.native import entry, language, targets

    for intrinsic in targets.SIGNATURES:
        llvm.add_symbol(f"simd.{intrinsic}", 1)  # Numba insists on linking what it compiles
    for name in LIBRARIES[library]:
        importlib.import_module(f"colibri_kernels.cpu.native.{name}")
    module = llvm.parse_assembly(targets.definitions(backend))
    processes = min(MAX_PROCESSES, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        for name, (symbol, text) in zip(language.EXPORTS, pool.map(_lower, language.EXPORTS), strict=True):
            part = llvm.parse_assembly(text)
            # Processes number their functions alike, so only the entry point may keep a name that linking sees.
            for value in (*part.functions, *part.global_variables):
                if not value.is_declaration and value.name != symbol:
                    value.linkage = "internal"
            part.get_function(symbol).name = name
            module.link_in(part)
    return {name: entry.signature(export) for name, export in language.EXPORTS.items()}, module


def _optimise(module: Any, exported: set[str], backend: Backend) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.set_option("colibri", "-unroll-threshold=20000")  # a loop of constant length must unroll, to free its lists
    target = llvm.Target.from_triple(f"{backend.machine}-unknown-linux-gnu")
    machine = target.create_target_machine(backend.cpu, backend.llvm_features, opt=3, reloc="pic", codemodel="small")
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in exported:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    needed = {function.name for function in module.functions if function.is_declaration}
    strays = {name for name in needed - C_FUNCTIONS if not name.startswith("llvm.")}
    if strays:
        exports = [function for function in module.functions if function.name in exported]
        callers = [function.name for function in exports if any(stray in str(function) for stray in strays)]
        raise RuntimeError(f"{callers} can raise or allocate, and so need Numba's runtime: {sorted(strays)}")
    return machine


def main(backend_name: str, library: str, file: str, *options: str) -> None:
    backend = BACKENDS[backend_name]
    path = Path(file)
    signatures, module = _lower_exports(backend, library)
    machine = _optimise(module, set(signatures), backend)
    # The loader needs writable memory for the addresses of C functions, but reserves some only if there is a variable.
    module.link_in(llvm.parse_assembly("@variable = global i64 1"))
    # Emitting changes a module, so the listing gets a copy.
    listing = machine.emit_assembly(module.clone()) if "--listing" in options else None
    write_cached(path, signatures, machine.emit_object(module))
    if listing:
        path.with_suffix(".s").write_text(listing)


if __name__ == "__main__":
    main(*sys.argv[1:])
