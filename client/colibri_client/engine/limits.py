"""Bounds that the commands check before they load the engine."""

MAX_PREFILL_CHUNK, MAX_THREADS = 1 << 16, 1024
