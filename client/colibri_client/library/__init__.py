"""The objects that `load` and `connect` return, and named conversations.

It imports `engine`, but only for `load`.
"""
