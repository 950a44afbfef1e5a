"""The `colibrid` command."""
