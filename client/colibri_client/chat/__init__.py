"""Between messages and tokens: tokenizers, chat templates, reasoning, tool calls and stop strings.

It imports only `grammar`, and computes nothing with the model.
"""
