"""Weights in RAM and VRAM: the shared memory, its slots, and who gets one.

It asks `policy` what to keep and `storage` for the bytes. It knows nothing of KV state.
"""
