"""What a forward pass runs on: the mapped weights, the KV blocks, and a lowered batch.

It imports no other folder of this package.
"""
