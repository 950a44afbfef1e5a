"""The arithmetic of colibrid: arrays in, arrays out.

`native/` holds the Numba source and is imported only by the process that compiles it. The modules beside this one
load the compiled code, record calls to it, and spread them over threads.
"""

# Raise this with any change to docs/arithmetic.md: results of different versions differ in their last bits.
ARITHMETIC_VERSION = 1


class KernelError(Exception):
    """The kernels can't be compiled or run here, or were given weights that they can't encode."""
