"""From an image's file to its pixels and its place in a prompt.

Every chat imports this, so Pillow is imported only once an image has come.
"""
