"""Conversation state: KV blocks in memory and on disk, and named conversations. Each user has their own.

It takes its memory from the budget that `cache` keeps. It imports `cache` and what lies below that.
"""
