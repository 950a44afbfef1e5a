"""The routes of ollama."""
