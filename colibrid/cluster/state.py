"""What a machine keeps of its cluster, in a private folder of its state. docs/formats.md describes the files."""

import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from colibrid.common.documents import Versioned, read_versioned
from colibrid.common.durable import write_durably
from colibrid.common.errors import ColibriError
from colibrid.common.home import find_home, make_private

FORMAT_VERSION = 1


class Rates(NamedTuple):
    """The bytes of weights that a machine gets through in a second, from each tier."""

    memory: int
    vram: int
    drive: int


class NodeRecord(Versioned):
    key: str  # It outlasts Ray's id and the address, so that a machine that comes back gets its layers again.
    name: str
    rates: Rates


class Membership(Versioned):
    address: str  # of the head
    host: str  # this machine's
    is_head: bool
    pid: int  # of `ray start`
    started: str  # when that process began, since its id may be used again
    scratch: str  # a folder for Ray's sockets and logs


class Assignment(NamedTuple):
    key: str  # of a node
    start: int
    stop: int

    @property
    def layers(self) -> range:
        return range(self.start, self.stop)


class Split(Versioned):
    model: str
    stages: list[Assignment]
    saved_at: float


def folder() -> Path:
    return find_home().state / "cluster"


def token_path() -> Path:
    return folder() / "token"


def _write(path: Path, record: Versioned) -> None:
    make_private(path.parent)
    write_durably(path, [msgspec.json.format(msgspec.json.encode(record)), b"\n"])


def read_node() -> NodeRecord | None:
    path = folder() / "node.json"
    return read_versioned(path, NodeRecord, FORMAT_VERSION) if path.exists() else None


def write_node(rates: Rates, name: str | None) -> None:
    known = read_node() or NodeRecord(FORMAT_VERSION, secrets.token_hex(8), socket.gethostname(), rates)
    _write(folder() / "node.json", NodeRecord(FORMAT_VERSION, known.key, name or known.name, rates))


def read_membership() -> Membership | None:
    path = folder() / "membership.json"
    return read_versioned(path, Membership, FORMAT_VERSION) if path.exists() else None


def write_membership(membership: Membership) -> None:
    _write(folder() / "membership.json", membership)


def forget_membership() -> None:
    for path in (folder() / "membership.json", token_path()):
        path.unlink(missing_ok=True)


def read_splits() -> dict[str, Split]:
    """By the structure of their models. One that is damaged is worked out again."""
    splits = {}
    for path in folder().glob("splits/*.json"):
        with suppress(ColibriError):
            splits[path.stem] = read_versioned(path, Split, FORMAT_VERSION)
    return splits


def write_split(structure: str, split: Split) -> None:
    _write(folder() / "splits" / f"{structure}.json", split)
