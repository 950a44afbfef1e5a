"""Conversation state: KV blocks in memory and on disk, and named conversations. Each user has their own."""
