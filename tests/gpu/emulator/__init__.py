"""A stand-in for the NVIDIA driver, beneath the real `cuda.bindings`, which runs the real PTX on the CPU.

It is stricter than a card where it can be: it checks every address, poisons fresh memory, shuffles the order of blocks
and threads, and does nothing until it is waited for. It says nothing of speed, and it is our own reading of NVIDIA's
documents, so it doesn't replace hardware.
"""

import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from tests.gpu.emulator.ptx import translate

# Whichever Python process loads this library is sent on to `driver.py`.
_SHIM = r"""
extern int PyGILState_Ensure(void), PyRun_SimpleString(const char *);
extern void PyGILState_Release(int);
int (*look_up)(const char *, void **);
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long flags, void *status) {
    if (!look_up) {
        int state = PyGILState_Ensure();
        PyRun_SimpleString("__import__('sys').path.append(ROOT); __import__('tests.gpu.emulator.driver')");
        PyGILState_Release(state);
    }
    return look_up(name, found);
}
"""


def _compile_c(source, path, *flags):
    draft = path.with_suffix(f".{os.getpid()}")
    command = ["cc", "-shared", "-fPIC", "-O1", "-ffp-contract=off", "-w", *flags, "-x", "c", "-", "-o", draft, "-lm"]
    subprocess.run(command, input=source.encode(), check=True)
    draft.replace(path)


@functools.cache
def load_ptx(ptx, folder):
    """The function that launches this kernel. `runtime.c` declares it."""
    here = Path(__file__).parent
    runtime = (here / "runtime.c").read_text()
    key = hashlib.sha256((ptx + runtime + (here / "ptx.py").read_text()).encode()).hexdigest()
    path = folder / f"{key}.so"
    if not path.exists():
        _compile_c(runtime.replace("// THE KERNEL", translate(ptx)), path, "-fwrapv", "-march=native")
    return ctypes.CDLL(path).launch


def write_driver(folder, root):
    path = folder / "libcuda.so.1"
    _compile_c(_SHIM.replace("ROOT", f"'{root}'"), path, "-Wl,-soname,libcuda.so.1")
    return path
