"""The sublayers that families are composed of. Each `record`s its ops, and computes nothing itself.

It imports the kernels' `ops`, and no other folder of this package. So it knows no address and no device.
"""
