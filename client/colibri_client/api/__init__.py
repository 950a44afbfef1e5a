"""The HTTP API: one more client of the daemon, which speaks OpenAI's and Anthropic's protocols.

`routes.py` lists every route but the dashboard's. It imports `engine` and what lies below that.
"""
