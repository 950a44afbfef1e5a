"""The `colibrid` command. Each file has a few of its subcommands.

It may import any folder of this package. Slow imports wait until a subcommand needs them.
"""
