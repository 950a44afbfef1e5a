"""The sublayers that families are composed of. Each `record`s its steps for a batch.

It imports `experts`, `runtime` and the kernels' ops.
"""
