"""What every back end shares: the shapes in memory, the arithmetic's constants, and the cache of compiled code.

It imports no other folder of ours.
"""
