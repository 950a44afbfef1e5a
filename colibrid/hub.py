"""A checkpoint on the Hugging Face hub."""

import fnmatch
import hashlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors, utils
from huggingface_hub.utils.tqdm import tqdm

from colibrid.documents import read_json, read_text
from colibrid.errors import ColibriError
from colibrid.formats import colibri
from colibrid.formats.checkpoint import SHARD_INDEX, assemble, indexed_shards
from colibrid.formats.grid import Config, grid_of
from colibrid.formats.manifest import DOCUMENTS, Manifest, Stamp
from colibrid.formats.safetensors import Shard, header_length, parse_header, read_shard

_PARALLEL_REQUESTS, _PATIENCE_SECONDS, _BRIEF_SECONDS = 8, 60, 3


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise ColibriError(f"{repository} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ColibriError(f"{repository} is neither a folder here nor a repository that the hub shows you") from error
    except ColibriError:
        raise
    except Exception as error:  # the hub's client passes on whatever its transports raise
        reason = str(error).strip().partition("\n")[0].removesuffix(": None.").rstrip(".") or type(error).__name__
        raise ColibriError(f"can't download {repository}: {reason}") from error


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
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, file), str):
        return read_text(Path(cached))
    with suppress(ColibriError), _explained(repository), utils.disable_progress_bars():
        # The download would keep retrying for half a minute.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, file), timeout=_BRIEF_SECONDS)
        return read_text(Path(huggingface_hub.hf_hub_download(repository, file)))
    return None


class Repository:
    """Refuses a model that we can't run before any weights are downloaded."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        with _explained(name):
            info = huggingface_hub.model_info(name, revision=revision, files_metadata=True)
            self.revision = str(info.sha)
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
            self.is_container = colibri.FIRST_SHARD in sizes
            if "config.json" not in sizes or not sizes.keys() & {SHARD_INDEX, "model.safetensors", colibri.FIRST_SHARD}:
                raise ColibriError(f"{name} is not a safetensors checkpoint: it lacks config.json or model.safetensors")
            self._config = read_json(self._fetch("config.json"), Config)
            grid_of(self._config, name)
            if self.is_container:
                shards = fnmatch.filter(sizes, "out-*.safetensors")
            else:
                shards = indexed_shards(self._fetch(SHARD_INDEX)) if SHARD_INDEX in sizes else ["model.safetensors"]
            self._sizes = {file: sizes.get(file) or self._ask_size(file) for file in shards}
        self._documents = [file for file in DOCUMENTS if file in sizes]
        self._digests = {file.rfilename: file.lfs.sha256 for file in info.siblings or [] if file.lfs}
        self._headers: dict[str, Shard] = {}
        self._downloaded: dict[str, Stamp] = {}
        self.size_bytes = sum(self._sizes.values())

    def _url(self, file: str) -> str:
        return huggingface_hub.hf_hub_url(self.name, file, revision=self.revision)

    def _ask_size(self, file: str) -> int:
        """The hub lists sizes with the files, but not all of its mirrors do."""
        return huggingface_hub.get_hf_file_metadata(self._url(file)).size or 0

    def _fetch(self, file: str, folder: Path | None = None, advance: Callable[[int], None] = lambda _: None) -> Path:
        options: dict[str, Any] = {"revision": self.revision, "local_dir": folder, "tqdm_class": _reporting_to(advance)}
        return Path(huggingface_hub.hf_hub_download(self.name, file, **options))

    def _in_hub_cache(self, file: str) -> Path | None:
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def _first_bytes(self, file: str, count: int) -> bytes:
        """Streamed, since a mirror may ignore the range and send the whole shard."""
        headers = utils.build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        with utils.http_stream_backoff("GET", self._url(file), headers=headers, timeout=_PATIENCE_SECONDS) as response:
            utils.hf_raise_for_status(response)
            return bytes(next(response.iter_bytes(count), b""))

    def _read_header(self, file: str) -> Shard:
        if cached := self._in_hub_cache(file):
            return read_shard(cached)
        size, shown = self._sizes[file], Path(self.name, file)
        length = header_length(self._first_bytes(file, 64), size, shown)
        return parse_header(self._first_bytes(file, 8 + length)[8:], Stamp(0, 0, size, 0), shown)

    def manifest(self, folder: Path) -> Manifest:
        """As it will be once the shards are in `folder`. Only their headers are downloaded."""
        with _explained(self.name), ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
            self._headers = dict(zip(self._sizes, threads.map(self._read_header, self._sizes), strict=True))
        manifest = assemble(self._config, self._headers, Path(self.name))
        manifest.folder = str(folder)
        return manifest

    def documents(self) -> dict[str, str]:
        with _explained(self.name):
            return {file: read_text(self._fetch(file)) for file in self._documents}

    def missing_bytes(self, files: Iterable[str]) -> int:
        return sum(self._sizes[file] for file in files if not self._in_hub_cache(file))

    def _is_genuine(self, path: Path) -> bool:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self._digests.get(path.name)

    def download(self, file: str, folder: Path, advance: Callable[[int], None]) -> Stamp:
        """Weights don't go to the hub's cache, where they would stay for good. Those already there are linked."""
        if file in self._downloaded:
            return self._downloaded[file]
        path, is_sound = folder / file, True
        with _explained(self.name):
            if cached := self._in_hub_cache(file):
                folder.mkdir(exist_ok=True)
                path.unlink(missing_ok=True)
                path.symlink_to(cached)
            elif path.exists() and self._is_genuine(path):  # from an earlier try, which may have ended in a power cut
                advance(self._sizes[file])
            else:
                path.unlink(missing_ok=True)
                self._fetch(file, folder, advance)
                is_sound = file not in self._digests or self._is_genuine(path)  # some mirrors give no hashes
        if not is_sound or (shard := read_shard(path)).tensors != self._headers[file].tensors:
            path.unlink()
            raise ColibriError(f"the download of {file} from {self.name} is not the shard that the hub described")
        self._downloaded[file] = shard.stamp
        return shard.stamp
