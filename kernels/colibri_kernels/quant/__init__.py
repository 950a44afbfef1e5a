"""The weight encodings. Each is one row of the table in `encodings.py`, which is the place to add one.

It is plain NumPy, and imports only `common`. So the daemon may import it, for sizes.
"""
