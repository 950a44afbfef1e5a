"""Reading a GGUF model's manifest and documents from its files."""

import functools
from pathlib import Path

from colibrid.common.errors import ColibriError
from colibrid.formats.gguf.files import split_names
from colibrid.formats.gguf.header import Header, read_header
from colibrid.formats.gguf.model import documents_of
from colibrid.formats.gguf.mtp_files import heads_beside, pair
from colibrid.formats.manifest import HeaderChecksum, Manifest


def _read_headers(path: Path) -> list[Header]:
    return [read_header(path.with_name(name)) for name in split_names(path.name)]


def read_gguf(path: Path) -> Manifest:
    heads = heads_beside(path)
    manifest, _ = pair(_read_headers(path), heads, lambda name: read_header(path.with_name(name)))
    manifest.heads_beside = heads
    read_gguf_documents(manifest)  # so that a tokenizer that we lack is refused now
    return manifest


@functools.lru_cache(maxsize=2)  # a large vocabulary takes most of a second, and every client needs it
def _read_documents(path: Path, checksums: tuple[HeaderChecksum, ...]) -> dict[str, str]:
    headers = _read_headers(path)
    if tuple(header.checksum for header in headers) != checksums:
        raise ColibriError(f"{path} changed while it was read. Try again")
    return documents_of(headers)


def read_gguf_documents(manifest: Manifest) -> dict[str, str]:
    """The config and tokenizer files, made from the same headers that the manifest was read from."""
    checksums = tuple(manifest.headers[name] for name in split_names(manifest.first_file))
    return dict(_read_documents(manifest.path, checksums))
