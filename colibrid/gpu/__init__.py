"""NVIDIA GPUs, as the daemon and its clients both see them: the driver, and how an expert lies in VRAM.

It imports only `common`, `ipc` and the kernels' table of encodings. The client may import it.
"""
