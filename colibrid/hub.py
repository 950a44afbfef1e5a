"""A checkpoint on the Hugging Face hub."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars, tqdm

from colibrid.documents import read_json
from colibrid.errors import ColibriError
from colibrid.formats.checkpoint import SHARD_INDEX, indexed_shards
from colibrid.formats.families import grid_of
from colibrid.formats.manifest import DOCUMENTS


class _ShardBar(tqdm):
    """The hub's own progress bar, titled with the file's name alone."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options | {"desc": Path(options.get("desc") or "").name, "unit_divisor": 1024})  # type: ignore[no-untyped-call]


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
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ColibriError(f"can't download {repository}: {reason}. Run the command again to resume") from error


class Repository:
    """Refuses a model that we can't run before any weights are downloaded."""

    def __init__(self, name: str) -> None:
        self.name = name
        with _explained(name), disable_progress_bars():
            info = huggingface_hub.model_info(name, files_metadata=True)
            self.revision = str(info.sha)
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
            if "config.json" not in sizes or not sizes.keys() & {SHARD_INDEX, "model.safetensors"}:
                raise ColibriError(f"{name} is not a safetensors checkpoint: it lacks config.json or model.safetensors")
            self.config = read_json(self._fetch("config.json"), dict[str, object])
            self.grid = grid_of(self.config, name)
            shards = indexed_shards(self._fetch(SHARD_INDEX)) if SHARD_INDEX in sizes else ["model.safetensors"]
            self._shards = {file: sizes.get(file) or self._ask_size(file) for file in shards}
        self._small_files = [file for file in (*DOCUMENTS, SHARD_INDEX) if file in sizes]
        self.size_bytes = sum(self._shards.values())

    def _ask_size(self, file: str) -> int:
        """The hub lists sizes with the files, but not all of its mirrors do."""
        url = huggingface_hub.hf_hub_url(self.name, file, revision=self.revision)
        return huggingface_hub.get_hf_file_metadata(url).size or 0

    def _fetch(self, file: str, folder: Path | None = None, bar: type[tqdm] | None = None) -> Path:
        return Path(
            huggingface_hub.hf_hub_download(self.name, file, revision=self.revision, local_dir=folder, tqdm_class=bar)
        )

    def _in_hub_cache(self, file: str) -> Path | None:
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def missing_bytes(self, folder: Path) -> int:
        return sum(
            size for file, size in self._shards.items() if not (self._in_hub_cache(file) or (folder / file).exists())
        )

    def download(self, folder: Path) -> None:
        """Weights don't go to the hub's cache, where they would stay for good. Those already there are linked."""
        if not sys.stderr.isatty():
            disable_progress_bars()
        with _explained(self.name):
            with disable_progress_bars():
                for file in self._small_files:
                    self._fetch(file, folder)
            for file in self._shards:
                if cached := self._in_hub_cache(file):
                    (folder / file).unlink(missing_ok=True)
                    (folder / file).symlink_to(cached)
                else:
                    self._fetch(file, folder, _ShardBar)
