"""Bounds that the commands check before they load the engine."""

MAX_PREFILL_CHUNK = 1 << 16
MAX_THREADS = 1024
