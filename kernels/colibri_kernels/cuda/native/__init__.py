"""The Numba source of the kernels for NVIDIA GPUs. They follow docs/arithmetic.md, and so give the CPU's bits."""
