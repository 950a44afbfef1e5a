"""The weight encodings: their sizes, and where their bits lie.

It is plain NumPy, and imports only `common`.
"""
