"""A stand-in for the NVIDIA driver, beneath the real `cuda.bindings`, which runs the real PTX on the CPU.

It is stricter than a card where it can be: it checks every address, poisons fresh memory, and does nothing until it is
waited for. It says nothing of speed, and it is our own reading of NVIDIA's documents, so it doesn't replace hardware.
"""

import subprocess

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


def compile_c(source, path, *flags):
    command = ["cc", "-shared", "-fPIC", "-O1", "-ffp-contract=off", "-w", *flags, "-x", "c", "-", "-o", path, "-lm"]
    subprocess.run(command, input=source.encode(), check=True)


def write_driver(folder, root):
    path = folder / "libcuda.so.1"
    compile_c(_SHIM.replace("ROOT", f"'{root}'"), path, "-Wl,-soname,libcuda.so.1")
    return path
