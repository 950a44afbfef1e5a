"""The HTTP API: one more client of the daemon, which speaks OpenAI's and Anthropic's protocols."""
