"""Embeddings and reranking scores: from texts to tokens, through the engine in batches, and then pooled.

It knows nothing of HTTP. `api/embedding_requests.py` has the protocols.
"""
