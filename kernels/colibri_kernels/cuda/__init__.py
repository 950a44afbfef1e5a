"""The kernels for NVIDIA GPUs, and what their callers must know to launch them.

`native/` is the Numba source. This folder imports `quant` and `common`.
"""
