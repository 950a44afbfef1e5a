"""What a forward pass works on: the mapped weights, the KV blocks, and the buffers of one batch.

It imports no other folder of this package.
"""
