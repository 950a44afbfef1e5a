"""The dashboard. Its page is plain files, with no build step and nothing from other hosts.

It imports `api`, whose server it adds routes to, and `atlas`.
"""
