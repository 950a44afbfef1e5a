"""Small helpers that every part shares: errors, sizes, folders, settings and the terminal.

It imports no other folder of ours. The client may import it.
"""
