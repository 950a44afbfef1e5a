"""The files of one commit of a repository on the Hugging Face hub."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors, utils

from colibrid.errors import ColibriError
from colibrid.sizes import MIB

PARALLEL_REQUESTS, _PATIENCE_SECONDS = 8, 60


@contextmanager
def explained(repository: str) -> Iterator[None]:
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


class HubFiles:
    def __init__(self, name: str, revision: str | None = None) -> None:
        with explained(name):
            info = huggingface_hub.model_info(name, revision=revision, files_metadata=True)
        self.name, self.revision = name, str(info.sha)
        self._sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        self._digests = {file.rfilename: file.lfs.sha256 for file in info.siblings or [] if file.lfs}
        self.names = list(self._sizes)

    def _url(self, file: str) -> str:
        return huggingface_hub.hf_hub_url(self.name, file, revision=self.revision)

    def size_of(self, file: str) -> int:
        """The hub lists sizes with the files, but not all of its mirrors do."""
        if not self._sizes.get(file):
            with explained(self.name):
                self._sizes[file] = huggingface_hub.get_hf_file_metadata(self._url(file)).size or 0
        return self._sizes[file]

    def _stream(self, file: str, start: int, end: int) -> Iterator[bytes]:
        """A mirror may ignore the range, and send the whole file."""
        headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        url = self._url(file)
        with (
            explained(self.name),
            utils.http_stream_backoff("GET", url, headers=headers, timeout=_PATIENCE_SECONDS) as response,
        ):
            utils.hf_raise_for_status(response)
            position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            for part in response.iter_bytes(min(MIB, end)):
                yield part[max(0, start - position) : end - position]
                if (position := position + len(part)) >= end:
                    return

    def first_bytes(self, file: str, count: int) -> bytes:
        return b"".join(self._stream(file, 0, count))

    def has_digest(self, file: str) -> bool:
        """Some mirrors give none."""
        return file in self._digests

    def is_genuine(self, file: str, path: Path) -> bool:
        with path.open("rb") as copy:
            return hashlib.file_digest(copy, "sha256").hexdigest() == self._digests.get(file)

    def resume(self, file: str, path: Path, advance: Callable[[int], None]) -> None:
        """Download what `path` lacks. The hub's own client would start a file of 50 GB again."""
        size = self.size_of(file)
        with path.open("ab") as copy:
            for part in self._stream(file, copy.tell(), size) if copy.tell() < size else ():
                advance(copy.write(part))
            copy.flush()
            os.fsync(copy.fileno())
        if path.stat().st_size < size:
            raise ColibriError(f"the download of {file} from {self.name} ended early")
        if path.stat().st_size > size or (self.has_digest(file) and not self.is_genuine(file, path)):
            path.unlink()
            raise ColibriError(f"the download of {file} from {self.name} is not the file that the hub described")
