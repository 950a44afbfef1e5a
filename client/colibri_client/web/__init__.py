"""The dashboard. Its page is plain files, with no build step and nothing from other hosts."""
