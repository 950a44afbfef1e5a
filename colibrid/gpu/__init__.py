"""NVIDIA GPUs, as the daemon and its clients both see them: the driver, and how weights lie in VRAM.

It imports only `common` and `ipc`. The client may import it.
"""
