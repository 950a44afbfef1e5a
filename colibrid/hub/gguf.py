"""One quantisation of a GGUF repository on the Hugging Face hub."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from colibrid.common.errors import ColibriError
from colibrid.formats.gguf.files import models_among, split_names, stem_of
from colibrid.formats.gguf.header import Header, parse_header
from colibrid.formats.gguf.mtp_files import Pairing, pair
from colibrid.formats.manifest import FileStamp, Manifest
from colibrid.hub.files import PARALLEL_REQUESTS, HubFiles, explained


def choose(models: list[str], repository: str, quant: str) -> str:
    """Of the names that end in `quant`, the shortest: Q4_K_M is not UD-Q4_K_M where there are both."""
    ending = re.compile(rf"(^|[-./_]){re.escape(stem_of(quant))}$", re.IGNORECASE)
    found = sorted((len(stem_of(Path(name).name)), name) for name in models if ending.search(stem_of(name)))
    if not found:
        raise ColibriError(f"{repository} has no GGUF for {quant}. It has: {', '.join(models) or 'none'}")
    tied = [name for length, name in found if length == found[0][0]]
    if len(tied) > 1:
        raise ColibriError(f"{quant} fits {', '.join(tied)}. Put more of the name after the colon")
    return found[0][1]


class GgufRepository:
    """A model's files, and those of its MTP head if the repository has one apart. Headers are read when needed."""

    def __init__(self, source: str, revision: str | None = None, hub: HubFiles | None = None) -> None:
        repository, _, quant = source.partition(":")
        self.hub = hub = hub or HubFiles(repository, revision)
        self._own_files = split_names(choose(models_among(hub.names), repository, quant))
        for file in self._own_files:
            self._require(file)

    def _require(self, file: str) -> None:
        if file not in self.hub.names:
            raise ColibriError(f"{self.hub.name} lacks {file}")

    def _header(self, file: str) -> Header:
        self._require(file)
        stamp = FileStamp(0, 0, self.hub.size_of(file), 0)
        shown = Path(self.hub.name, file)
        return parse_header(lambda count: self.hub.first_bytes(file, count), stamp, shown)

    @functools.cached_property
    def headers(self) -> list[Header]:
        """Of the model's own files."""
        with explained(self.hub.name), ThreadPoolExecutor(PARALLEL_REQUESTS) as threads:
            return list(threads.map(self._header, self._own_files))

    @functools.cached_property
    def _pairing(self) -> Pairing:
        return pair(self.headers, self.hub.names, self._header)

    @property
    def manifest(self) -> Manifest:
        return self._pairing.manifest

    @property
    def files(self) -> list[str]:
        return self._own_files + self._pairing.head_files

    @property
    def download_bytes(self) -> int:
        return sum(map(self.hub.size_of, self.files))
