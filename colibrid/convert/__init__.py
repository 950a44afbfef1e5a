"""`pull`: download a checkpoint, quantise it, and register the result. It runs in the command's own process."""
