"""GGUF files, served in place: they are given the manifest and the documents that a checkpoint would have."""
