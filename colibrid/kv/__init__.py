"""Conversation state: KV blocks and snapshots, in memory and on disk, and named conversations, for each user.

It takes its memory from the budget that `cache` keeps. It imports `cache` and what lies below that.
"""
