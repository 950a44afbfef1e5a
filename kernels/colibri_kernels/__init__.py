"""The arithmetic of colibrid: arrays in, arrays out.

The two `native/` folders hold the Numba source, and are imported only by the process that compiles them. Nothing
here imports the daemon or the client.
"""

# Raise this with any change to a result. Saved KV state of another version is then computed again.
ARITHMETIC_VERSION = 1


class KernelError(Exception):
    """The kernels can't be compiled or run here, or were given weights that they can't encode."""
