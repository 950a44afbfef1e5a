"""The daemon itself: its sockets, what each request does, and its start and end.

It imports `kv`, `cache` and what lies below them, and never the kernels.
"""
