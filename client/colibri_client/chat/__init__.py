"""Between messages and tokens: tokenizers, chat templates, reasoning, tool calls and stop strings.

Of this package, it imports only `grammar`, and computes nothing with the model.
"""
