"""The serving process: its sockets, its requests and its life."""
