"""The `colibri-client` command."""
