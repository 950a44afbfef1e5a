"""Running kernels on the CPU: lowering an op list, loading compiled code, and the threads that replay it.

`native/` is the Numba source. This folder imports `ops`, `quant` and `common`.
"""
