"""NVIDIA GPUs, as the daemon and its clients both see them."""
