"""Which topics each expert serves. The built-in texts in `topics` were written by a model, for this purpose.

It imports `engine` and what lies below that.
"""
