"""One reader for each way that a model lies on disk. Each gives the same `Manifest`."""
