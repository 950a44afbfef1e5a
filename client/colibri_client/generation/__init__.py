"""From messages to tokens, and from logits to text."""
