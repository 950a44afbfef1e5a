"""One quantisation of a GGUF repository on the Hugging Face hub."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from colibrid.common.errors import ColibriError
from colibrid.formats.gguf.files import models_among, split_names, stem_of
from colibrid.formats.gguf.header import Header, parse_header
from colibrid.formats.manifest import FileStamp
from colibrid.hub.files import PARALLEL_REQUESTS, HubFiles, explained


def _choose(models: list[str], repository: str, quant: str) -> str:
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
    def __init__(self, source: str, revision: str | None = None) -> None:
        repository, _, quant = source.partition(":")
        self.hub = hub = HubFiles(repository, revision)
        self.files = split_names(_choose(models_among(hub.names), repository, quant))
        if absent := [file for file in self.files if file not in hub.names]:
            raise ColibriError(f"{repository} lacks {absent[0]}")
        self.download_bytes = sum(map(hub.size_of, self.files))

    def _header(self, file: str) -> Header:
        stamp = FileStamp(0, 0, self.hub.size_of(file), 0)
        shown = Path(self.hub.name, file)
        return parse_header(lambda count: self.hub.first_bytes(file, count), stamp, shown)

    def headers(self) -> list[Header]:
        with explained(self.hub.name), ThreadPoolExecutor(PARALLEL_REQUESTS) as threads:
            return list(threads.map(self._header, self.files))
