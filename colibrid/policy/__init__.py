"""What to keep in memory. Pure bookkeeping with no I/O, so that a test can replay any history.

It imports only `common`.
"""
