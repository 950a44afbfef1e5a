"""One reader for each way that a model lies on disk. Each gives the same `Manifest`.

It reads headers and documents, and no weights. It imports only `common`, `ipc` and the kernels' table of
encodings. The client may import it.
"""
