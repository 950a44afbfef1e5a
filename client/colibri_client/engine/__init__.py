"""Running a model: forward passes, one answer's progress through them, and the `Runner` that callers hold.

It imports `models`, `experts`, `gpu`, `generation` and what lies below them.
"""
