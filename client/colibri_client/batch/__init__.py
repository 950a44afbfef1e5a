"""`colibri-client batch`: a file of requests in, a file of results out, both in OpenAI's batch format.

`run.py` ties it together. Bodies are parsed and responses written by `api`, with no server.
"""
