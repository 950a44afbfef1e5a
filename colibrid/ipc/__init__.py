"""How a client and the daemon talk: the protocol, a connection, and starting a daemon.

It imports only `common`. The client may import it.
"""
