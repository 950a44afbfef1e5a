"""Small text files: a model's config, tokenizer and template, and our own settings."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from colibrid.common.errors import ColibriError
from colibrid.common.os_errors import describe
from colibrid.common.sizes import MIB, format_size

T = TypeVar("T")

MAX_DOCUMENT_BYTES = 128 * MIB  # the largest tokenizers are about 35 MB
MAX_NESTING = 64  # of JSON that we walk recursively


class Versioned(msgspec.Struct):
    format: int


def require_no_nuls(text: str, origin: object) -> str:
    """UTF-16 without a byte-order mark is valid UTF-8, with a NUL beside each letter."""
    if "\0" in text:
        raise ColibriError(f"{origin} is not UTF-8 text: it has NUL bytes, so it may be UTF-16. Save it as UTF-8")
    return text


def read_text(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise ColibriError(f"{path} is not a file")
        size = path.stat().st_size
        if size > MAX_DOCUMENT_BYTES:
            raise ColibriError(f"{path} is {format_size(size)}; the limit is {format_size(MAX_DOCUMENT_BYTES)}")
        # Not `read_text`: over a tokenizer, its handling of line ends takes 20 ms of every client's start.
        data = path.read_bytes()
        text = require_no_nuls(data.decode("utf-8-sig"), path)
        return text.replace("\r\n", "\n").replace("\r", "\n") if b"\r" in data else text
    except OSError as error:
        raise ColibriError(describe(error)) from error
    except UnicodeDecodeError as error:
        raise ColibriError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}") from error


def parse_json(text: str | bytes, kind: type[T], origin: object) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ColibriError(f"{origin}: {error}") from error
    except RecursionError as error:
        raise ColibriError(f"{origin} is nested too deeply") from error


def require_shallow(value: T, origin: object) -> T:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        inner = (each for outer in level for each in (outer.values() if isinstance(outer, dict) else outer))
        level = [each for each in inner if isinstance(each, dict | list)]
    if level:
        raise ColibriError(f"{origin} is nested more than {MAX_NESTING} deep")
    return value


def read_json(path: Path, kind: type[T]) -> T:
    return parse_json(read_text(path), kind, path)


def require_format(found: int, newest: int, origin: object) -> None:
    """Whoever raises a format's version must go on reading the older ones."""
    if found > newest:
        raise ColibriError(f"{origin} has format {found}, and this colibrid reads {newest}. Upgrade colibrid")
    if found < 1:
        raise ColibriError(f"{origin} is damaged: there is no format {found}")


def read_versioned(path: Path, kind: type[T], version: int) -> T:
    require_format(read_json(path, Versioned).format, version, path)
    return read_json(path, kind)
