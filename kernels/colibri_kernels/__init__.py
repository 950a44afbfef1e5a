"""The arithmetic of colibrid: arrays in, arrays out.

`native/` holds the Numba source and is imported only by the process that compiles it. The modules beside this one
load the compiled code, record calls to it, and spread them over threads.
"""

# Raise this with any change to a result. Saved KV state of another version is then computed again.
ARITHMETIC_VERSION = 1


class KernelError(Exception):
    """The kernels can't be compiled or run here, or were given weights that they can't encode."""
