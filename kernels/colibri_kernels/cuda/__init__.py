"""Running an op list on NVIDIA GPUs: the kernels, and the lowering from ops to launches of them.

Nothing here calls the driver, so all of it works without a card. `native/` is the Numba source. This folder imports
`ops`, `quant` and `common`.
"""
