"""A checkpoint on the Hugging Face hub."""

import fnmatch
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import utils
from huggingface_hub.utils.tqdm import tqdm

from colibrid.common.documents import read_json, read_text
from colibrid.common.errors import ColibriError
from colibrid.formats import colibri
from colibrid.formats.checkpoint import SHARD_INDEX, assemble, indexed_shards
from colibrid.formats.config_values import Config
from colibrid.formats.expert_layout import expert_layout_of
from colibrid.formats.gguf.files import models_among
from colibrid.formats.manifest import DOCUMENTS, FileStamp, Manifest
from colibrid.formats.safetensors import Shard, header_length, parse_header, read_shard
from colibrid.hub.files import PARALLEL_REQUESTS, HubFiles, explained

_BRIEF_SECONDS = 3


class NoQuantError(ColibriError):
    """A repository of GGUF files was named without one of them."""

    def __init__(self, hub: HubFiles) -> None:
        super().__init__(
            f"{hub.name} holds GGUF files. Choose one, as in {hub.name}:Q4_K_M. `colibrid pull {hub.name}` lists them"
        )
        self.hub = hub


def require_checkpoint(hub: HubFiles) -> None:
    if "config.json" not in hub.names or not {*hub.names} & {SHARD_INDEX, "model.safetensors", colibri.FIRST_SHARD}:
        if models_among(hub.names):
            raise NoQuantError(hub)
        raise ColibriError(f"{hub.name} is not a safetensors checkpoint: it lacks config.json or model.safetensors")


def _reporting_to(advance: Callable[[int], None]) -> type[tqdm]:
    class Bar(tqdm):
        """Draws nothing. With the methods for transfers, the hub's client makes no second bar for those."""

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        def update_transfer(self, *_: object, **__: object) -> None:
            pass

        set_transfer_postfix_str = update_transfer

    return Bar


def cached_document(repository: str, file: str) -> str | None:
    """From the hub's cache, or else downloaded into it. None, and soon, if the hub doesn't answer."""
    cached = huggingface_hub.try_to_load_from_cache(repository, file)
    if isinstance(cached, str):
        return read_text(Path(cached))
    with suppress(ColibriError), explained(repository), utils.disable_progress_bars():
        # The download would keep retrying for half a minute.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, file), timeout=_BRIEF_SECONDS)
        return read_text(Path(huggingface_hub.hf_hub_download(repository, file)))
    return None


class Repository:
    """Refuses a model that we can't run before any weights are downloaded."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self._hub = hub = HubFiles(name, revision)
        self.name = name
        self.revision = hub.revision
        self.is_container = colibri.FIRST_SHARD in hub.names
        require_checkpoint(hub)
        with explained(name):
            self._config = read_json(self._fetch("config.json"), Config)
            expert_layout_of(self._config, name)
            if self.is_container:
                shards = fnmatch.filter(hub.names, "out-*.safetensors")
            else:
                shards = indexed_shards(self._fetch(SHARD_INDEX)) if SHARD_INDEX in hub.names else ["model.safetensors"]
        self._sizes = {file: hub.size_of(file) for file in shards}
        self._documents = [file for file in DOCUMENTS if file in hub.names]
        self._headers: dict[str, Shard] = {}
        self._downloaded: dict[str, FileStamp] = {}
        self.download_bytes = self.missing_bytes(self._sizes)

    def _fetch(self, file: str, folder: Path | None = None, advance: Callable[[int], None] = lambda _: None) -> Path:
        options: dict[str, Any] = {"revision": self.revision, "local_dir": folder, "tqdm_class": _reporting_to(advance)}
        return Path(huggingface_hub.hf_hub_download(self.name, file, **options))

    def _in_hub_cache(self, file: str) -> Path | None:
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def _read_header(self, file: str) -> Shard:
        if cached := self._in_hub_cache(file):
            return read_shard(cached)
        size = self._sizes[file]
        shown = Path(self.name, file)
        length = header_length(self._hub.first_bytes(file, 64), size, shown)
        return parse_header(self._hub.first_bytes(file, 8 + length)[8:], FileStamp(0, 0, size, 0), shown)

    def manifest(self, folder: Path) -> Manifest:
        """The manifest as it will be once the shards are in `folder`. Only their headers are downloaded."""
        with explained(self.name), ThreadPoolExecutor(PARALLEL_REQUESTS) as threads:
            self._headers = dict(zip(self._sizes, threads.map(self._read_header, self._sizes), strict=True))
        manifest = assemble(self._config, self._headers, Path(self.name))
        manifest.folder = str(folder)
        return manifest

    def documents(self) -> dict[str, str]:
        with explained(self.name):
            return {file: read_text(self._fetch(file)) for file in self._documents}

    def missing_bytes(self, files: Iterable[str]) -> int:
        return sum(self._sizes[file] for file in files if not self._in_hub_cache(file))

    def download(self, file: str, folder: Path, advance: Callable[[int], None]) -> FileStamp:
        """Weights don't go to the hub's cache, where they would stay for good. Those already there are linked."""
        if file in self._downloaded:
            return self._downloaded[file]
        path = folder / file
        is_intact = True
        with explained(self.name):
            if cached := self._in_hub_cache(file):
                folder.mkdir(exist_ok=True)
                path.unlink(missing_ok=True)
                path.symlink_to(cached)
            elif path.exists() and self._hub.is_genuine(file, path):  # an earlier try may have ended in a power cut
                advance(self._sizes[file])
            else:
                path.unlink(missing_ok=True)
                self._fetch(file, folder, advance)
                is_intact = not self._hub.has_digest(file) or self._hub.is_genuine(file, path)
        shard = read_shard(path) if is_intact else None
        if shard is None or shard.tensors != self._headers[file].tensors:
            path.unlink()
            raise ColibriError(f"the download of {file} from {self.name} is not the shard that the hub described")
        self._downloaded[file] = shard.stamp
        return shard.stamp
