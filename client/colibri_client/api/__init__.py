"""The HTTP API: one more client of the daemon, with a folder for each protocol that it speaks.

`routes.py` gathers every route but the dashboard's. It imports `engine` and what lies below that.
"""
