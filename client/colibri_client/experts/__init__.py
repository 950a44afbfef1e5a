"""The seam between routing and storage: finding the chosen experts, fetching the missing ones, and prefetch.

Of this package, it imports only `runtime`.
"""
