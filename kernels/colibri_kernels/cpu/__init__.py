"""Running kernels on the CPU: choosing an instruction set, loading compiled code, and the threads that replay it.

`native/` is the Numba source. It imports `quant` and `common`.
"""
