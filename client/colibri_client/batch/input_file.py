"""The file of requests. Only each line's place is kept in memory, and the line is read again when its turn comes."""

import codecs
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO, Literal, NamedTuple

import msgspec
import xxhash

from colibri_client.api.bodies import MAX_BODY_BYTES
from colibrid.common.documents import parse_json, require_no_nuls
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import format_size

MAX_LINES = 1_000_000
MAX_ID_CHARACTERS = 512
MAX_LINE_BYTES = MAX_BODY_BYTES


class _Named(msgspec.Struct):
    custom_id: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_CHARACTERS)]


class Request(_Named):
    url: str
    body: msgspec.Raw
    method: Literal["POST", "post"] = "POST"

    @property
    def digest(self) -> str:
        """The same however the line is spaced."""
        head = msgspec.json.encode([self.custom_id, self.url])
        return xxhash.xxh3_64_hexdigest(head + msgspec.json.format(self.body, indent=-1))


class Line(NamedTuple):
    number: int
    offset: int
    length: int
    custom_id: str | None  # None unless it has one of its own
    digest: str = ""
    problem: str | None = None  # why it is no request


class InputChangedError(ColibriError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} was changed while it was being answered. Run the command again")


class InputFile:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self.name = name
        self.lines: list[Line] = []
        self.by_id: dict[str, Line] = {}
        self._file = file
        for number, offset, text in self._read_lines():
            if len(self.lines) == MAX_LINES:
                raise ColibriError(f"{name} is over the limit of {MAX_LINES} requests. Split it")
            line = self._check(Line(number, offset, len(text), None), text)
            self.lines.append(line)
            if line.custom_id:
                self.by_id[line.custom_id] = line
        if not self.lines:
            raise ColibriError(f"{name} has no requests")

    def _read_lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Those that aren't blank, each with its number and offset. One that is too long is cut short."""
        number = 0
        while text := self._file.readline(MAX_LINE_BYTES + 1):
            number += 1
            if number == 1:
                require_no_nuls(text[:4].decode("latin-1"), self.name)
            end = self._file.tell()
            rest = text
            while rest and not rest.endswith(b"\n"):
                rest = self._file.readline(MAX_LINE_BYTES)
            if len(text) <= MAX_LINE_BYTES:
                text = text.removeprefix(codecs.BOM_UTF8)  # of any line, since files get joined
            if text.strip() or len(text) > MAX_LINE_BYTES:
                yield number, end - len(text), text

    def _check(self, line: Line, text: bytes) -> Line:
        if len(text) > MAX_LINE_BYTES:
            return line._replace(problem=f"it is over the limit of {format_size(MAX_LINE_BYTES)}")
        try:
            custom_id = parse_json(text, _Named, "it is not a request").custom_id
            if first := self.by_id.get(custom_id):
                raise ColibriError(f"its custom_id {custom_id!r} is that of line {first.number}. Give each its own")
            line = line._replace(custom_id=custom_id)
            return line._replace(digest=parse_json(text, Request, "it is not a request").digest)
        except ColibriError as error:
            return line._replace(problem=f"{error!s:.1000}")

    def read(self, line: Line) -> Request:
        if line.problem:
            raise ColibriError(line.problem)
        try:
            request = parse_json(os.pread(self._file.fileno(), line.length, line.offset), Request, self.name)
        except ColibriError as error:
            raise InputChangedError(self.name) from error
        if request.digest != line.digest:
            raise InputChangedError(self.name)
        return request


@contextmanager
def open_input(path: Path | None) -> Iterator[InputFile]:
    """None is stdin. A pipe can be read only once, so it is copied to a temporary file."""
    if not path and sys.stdin is None:
        raise ColibriError("standard input is closed. Name a file of requests")
    with ExitStack() as files:
        file: BinaryIO = files.enter_context(path.open("rb")) if path else sys.stdin.buffer
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            pipe, file = file, files.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        yield InputFile(file, str(path or "stdin"))
