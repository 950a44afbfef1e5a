"""From logits to text: sampling, constraints, drafts, and the pieces of an answer.

It imports `chat` and `grammar`. The engine gives it the logits.
"""
