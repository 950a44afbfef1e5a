"""Computing experts on GPUs. Activations move; the weights stay in the daemon's VRAM."""
