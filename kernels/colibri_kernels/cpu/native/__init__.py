"""The kernels' Numba source. Only `build`, in a process of its own, imports it."""
