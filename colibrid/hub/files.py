"""The files of one commit of a repository on the Hugging Face hub."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import errors, utils
from huggingface_hub.utils import httpx

from colibrid.common.errors import ColibriError, DownloadError
from colibrid.common.sizes import MIB

T = TypeVar("T")

PARALLEL_REQUESTS = 8
RANGE_BYTES = 256 * MIB  # proxies and CDNs cut off a response that lasts for hours
# The waits between tries that bring no byte. A try that brings any starts the series again.
RETRY_SECONDS = (0.1, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
_TIMEOUT_SECONDS = 60
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


@contextmanager
def explained(repository: str) -> Iterator[None]:
    """Turn the errors of the hub's client into ours."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise DownloadError(f"{repository} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise DownloadError(f"{repository} is neither a folder here nor a repository that the hub shows you") from error
    except ColibriError:
        raise
    except Exception as error:  # the hub's client passes on whatever its transports raise
        reason = str(error).strip().partition("\n")[0].removesuffix(": None.").rstrip(".") or type(error).__name__
        raise DownloadError(f"can't download {repository}: {reason}") from error


def _retried(request: Callable[[], T]) -> T:
    """Only a dropped connection is tried again, so that someone who is offline is told at once."""
    for seconds in RETRY_SECONDS:
        try:
            return request()
        except _DROPPED:
            time.sleep(seconds)
    return request()


class HubFiles:
    def __init__(self, name: str, revision: str | None = None) -> None:
        with explained(name):
            info = _retried(lambda: huggingface_hub.model_info(name, revision=revision, files_metadata=True))
        self.name = name
        self.revision = str(info.sha)
        self._sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        self._digests = {file.rfilename: file.lfs.sha256 for file in info.siblings or [] if file.lfs}
        self.names = list(self._sizes)

    def _url(self, file: str) -> str:
        return huggingface_hub.hf_hub_url(self.name, file, revision=self.revision)

    def size_of(self, file: str) -> int:
        """The hub lists sizes with the files, but not all of its mirrors do."""
        if not self._sizes.get(file):
            with explained(self.name):
                self._sizes[file] = _retried(lambda: huggingface_hub.get_hf_file_metadata(self._url(file))).size or 0
        return self._sizes[file]

    def _request(self, file: str, start: int, end: int) -> Iterator[bytes]:
        """As many of these bytes as one response brings. The hub's client retries a server that says it is busy."""
        last = min(end, start + RANGE_BYTES) - 1
        headers = utils.build_hf_headers() | {"Range": f"bytes={start}-{last}", "Accept-Encoding": "identity"}
        with utils.http_stream_backoff(
            "GET", self._url(file), headers=headers, timeout=_TIMEOUT_SECONDS, retry_on_exceptions=()
        ) as response:
            utils.hf_raise_for_status(response)
            # A mirror may ignore the range, and send the whole file.
            position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
            for part in response.iter_bytes():
                yield part[max(0, start - position) : end - position]
                position += len(part)
                if position > end:
                    return

    def stream(self, file: str, start: int, end: int) -> Iterator[bytes]:
        """The bytes from `start` up to `end`, in order. After a dropped connection it goes on where it was."""
        position = start
        waits = iter(RETRY_SECONDS)
        with explained(self.name):
            while position < end:
                asked_from = position
                problem = "the server sent nothing"
                try:
                    for part in self._request(file, position, end):
                        position += len(part)
                        yield part
                except httpx.TransportError as error:
                    problem = str(error).rstrip(".") or type(error).__name__
                if position > asked_from:
                    waits = iter(RETRY_SECONDS)
                elif (seconds := next(waits, None)) is not None:
                    time.sleep(seconds)
                else:
                    raise DownloadError(
                        f"the download of {file} from {self.name} ended early, at byte {position}, "
                        f"and {len(RETRY_SECONDS)} more tries brought nothing: {problem}. Check the connection"
                    )

    def read_range(self, file: str, offset: int, count: int) -> bytes:
        """Fewer than `count` bytes only where the file ends."""
        return b"".join(self.stream(file, offset, min(offset + count, self.size_of(file))))

    def first_bytes(self, file: str, count: int) -> bytes:
        return self.read_range(file, 0, count)

    def has_digest(self, file: str) -> bool:
        """Whether the hub gives a SHA-256 for this file. Some of its mirrors give none."""
        return file in self._digests

    def is_genuine(self, file: str, path: Path) -> bool:
        with path.open("rb") as copy:
            return hashlib.file_digest(copy, "sha256").hexdigest() == self._digests.get(file)

    def resume(self, file: str, path: Path, advance: Callable[[int], None]) -> None:
        """Download what `path` lacks. The hub's own client would start a file of 50 GB again."""
        size = self.size_of(file)
        with path.open("ab") as copy:
            for part in self.stream(file, copy.tell(), size):
                advance(copy.write(part))
            copy.flush()
            os.fsync(copy.fileno())
        if path.stat().st_size > size or (self.has_digest(file) and not self.is_genuine(file, path)):
            path.unlink()
            raise DownloadError(f"the download of {file} from {self.name} is not the file that the hub described")
