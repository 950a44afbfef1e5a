"""Running forward passes on NVIDIA GPUs, with weights in the daemon's VRAM. `backend.py` is the way in.

It imports `experts`, `runtime` and `layers`, and the kernels' two lowerings. docs/gpu.md has the design.
"""
