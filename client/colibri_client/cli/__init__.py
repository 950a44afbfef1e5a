"""The `colibri-client` command.

It may import any folder of this package. Slow imports wait until a subcommand needs them.
"""
