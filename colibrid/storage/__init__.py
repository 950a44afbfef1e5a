"""The drives: reading checked blocks from a model's copies, their checksums, and the LMDB index.

It imports `formats`, `policy` and what lies below them.
"""
