"""Several machines, on Ray: joining them, sharing out a model's layers, and bringing each machine its files.

Both commands use it, so it imports nothing of the daemon's insides. Only `actors.py` and `ray_node.py` import Ray.
"""
