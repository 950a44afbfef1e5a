"""Measuring a model: its perplexity, and its distance from another.

It imports `engine` and what lies below that.
"""
