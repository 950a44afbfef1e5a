"""The experts' kernels for NVIDIA GPUs. They follow the CPU's arithmetic, bit for bit."""
