"""For `plan`, `pull` and `doctor`: whether a model fits, how fast it would be, and whether the machine is ready.

It imports `convert`, `cache`, what lies below them, and the kernels.
"""
