"""`pull`, `mirror` and `verify`: the long work on a model's files. It runs in the command's own process.

It imports `hub`, `storage` and the kernels, and nothing of the running daemon.
"""
