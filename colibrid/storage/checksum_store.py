"""The checksums that the daemon has recorded for each model. They are files, so they outlast a lost index.

A model's path has a record, which holds the checksums of its documents and headers. Its blocks' checksums are in a
table that belongs to the files' identity, since two paths to the same files share one cache. When the identity
changes, the checksums go with it, or damage could pass for a new model. Only `accept` ever replaces one.
"""

import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from colibrid.common.documents import Versioned, read_versioned
from colibrid.common.durable import sync_folder, write_durably
from colibrid.common.errors import ColibriError
from colibrid.common.home import make_private
from colibrid.formats.blocks import Blocks
from colibrid.formats.checksums import BlockChecksums, ChecksumTable, read_table, write_table
from colibrid.formats.file_checksums import MISSING, PullRecord, checksums_of, find_changes, read_pulled
from colibrid.formats.folders import documents_for, is_gone
from colibrid.formats.manifest import Manifest
from colibrid.ipc.protocol import Fault

FORMAT_VERSION = 1
_LOST = "the recorded checksums can't be used: "


class ChecksumRecord(Versioned, forbid_unknown_fields=True):
    path: str
    identity: str  # of its own files, without any indexer
    files: dict[str, str]
    origin: str  # the pull that they came from
    table: str  # the name of its blocks' table. A converted model has none: its folder holds those checksums
    indexer: str  # the path of one that `add --indexer` gave it


class CheckResult(msgspec.Struct):
    faults: list[Fault]
    checksums: BlockChecksums | None = None  # With faults, it is a private copy of those that still apply.
    documents: dict[str, str] = {}
    files: dict[str, str] = {}  # their checksums as they are now


def damage_error(faults: list[Fault], model: str) -> ColibriError:
    more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
    return ColibriError(
        f"{faults[0].detail}{more}. Restore it from an intact copy, or download it again. "
        f"After a change on purpose, run `colibrid verify {shlex.quote(model)} --accept`"
    )


class _FaultError(ColibriError):
    """Something that `verify --accept` can put right, unlike a failure to write."""

    def __init__(self, path: Path, detail: str) -> None:
        super().__init__(detail)
        self.fault = Fault(str(path), detail)


@contextmanager
def _reading(path: Path, consequence: str = "") -> Iterator[None]:
    try:
        yield
    except ColibriError as error:
        raise _FaultError(path, f"{consequence}{error}") from error


class ChecksumStore:
    """Its methods read and write files, so they are called off the event loop."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._open_tables: dict[str, BlockChecksums] = {}

    def check(self, manifest: Manifest) -> CheckResult:
        """Compare its documents and headers with the checksums that are recorded for them."""
        try:
            with _reading(manifest.path):
                documents = documents_for(manifest)
            with self._lock:
                return self._check(manifest, documents)
        except _FaultError as error:
            return CheckResult([error.fault])

    def _check(self, manifest: Manifest, documents: dict[str, str]) -> CheckResult:
        found = checksums_of(manifest, documents)
        record = self._find(manifest)
        if manifest.checksums and record and record.files == found:
            # A converted model that is as it was recorded. Checking an older one's digest would parse every header.
            pulled = PullRecord(record.origin, {})
        else:
            pulled = _pulled(manifest, documents, found, is_needed=not (record and manifest.first_file))
        if record and pulled.origin not in ("", record.origin):
            record = None  # another pull has taken this one's place
        recorded = record.files if record else {}
        earlier_table = self._folder / record.table if record and record.table else pulled.table
        faults = find_changes(Path(manifest.folder), found, recorded, pulled)
        if manifest.checksums:
            checksums = BlockChecksums(manifest.checksums)
        elif faults:
            checksums = BlockChecksums(_carry_over(earlier_table, manifest).values.tobytes())
        else:
            if not record or record.table != _table_name(manifest):
                self._start_table(manifest, _carry_over(earlier_table, manifest))
            checksums = self._open_table(_table_name(manifest))
        if not faults:
            self._put(manifest, recorded, pulled.origin or (record.origin if record else ""))
        return CheckResult(faults, checksums, documents, found)

    def record_files(self, manifest: Manifest, checked: CheckResult) -> None:
        """Record the checksums of the documents and headers, which must not change from now on.

        Call it only once the model is known to load, so that a user can still simply edit one that doesn't.
        """
        with self._lock:
            record = self._read(self._record_path(manifest.path))
            if record and not checked.faults and not checked.files.keys() <= record.files.keys():
                self._write(msgspec.structs.replace(record, files=checked.files | record.files))

    def accept(self, manifest: Manifest, values: bytes) -> None:
        """Record the files as they are now. `values` are their blocks' checksums."""
        documents = documents_for(manifest)
        found = checksums_of(manifest, documents)
        with self._lock:
            if name := _table_name(manifest):
                table = ChecksumTable(Blocks(manifest).keys(), np.frombuffer(values, "<u8"))
                write_table(make_private(self._folder) / name, table)
                if name in self._open_tables:
                    self._open_tables[name].replace(values)
            pulled = _pulled(manifest, documents, found, is_needed=False)
            self._put(manifest, dict.fromkeys(pulled.files, MISSING) | found, pulled.origin)

    def migrate(self, indexed: Manifest) -> None:
        """Take over the checksums that colibrid 0.1 kept in the index for files served in place."""
        with self._lock:
            if not self._record_path(indexed.path).exists():
                name = f"{indexed.identity}-{indexed.reader_version}.blocks"
                table = ChecksumTable(Blocks(indexed).keys(), np.frombuffer(indexed.checksums, "<u8"))
                write_table(make_private(self._folder) / name, table)
                self._write(ChecksumRecord(FORMAT_VERSION, str(indexed.path), indexed.identity, {}, "", name, ""))

    def indexer_of(self, manifest: Manifest) -> str:
        with self._lock, suppress(_FaultError):  # `check` reports that
            if record := self._find(manifest):
                return record.indexer
        return manifest.indexer

    def forget(self, path: Path) -> None:
        with self._lock:
            record = None
            with suppress(_FaultError):
                record = self._read(self._record_path(path))
            self._record_path(path).unlink(missing_ok=True)
            if record:
                self._delete_unused(record)

    def _record_path(self, model: Path) -> Path:
        return self._folder / f"{xxhash.xxh3_128_hexdigest(bytes(model))}.json"

    def _read(self, path: Path) -> ChecksumRecord | None:
        with _reading(path, _LOST):
            return read_versioned(path, ChecksumRecord, FORMAT_VERSION) if path.exists() else None

    def _all(self) -> list[ChecksumRecord]:
        records = []
        for path in self._folder.glob("*.json"):
            with suppress(_FaultError):
                records.append(self._read(path))
        return [record for record in records if record]

    def _find(self, manifest: Manifest) -> ChecksumRecord | None:
        """The record of this path, or else of the path that these files were moved from."""
        if record := self._read(self._record_path(manifest.path)):
            return record
        alike = (each for each in self._all() if each.identity == manifest.own_identity)
        return next((each for each in alike if is_gone(Path(each.path))), None)

    def _put(self, manifest: Manifest, files: dict[str, str], origin: str) -> None:
        old = None
        with suppress(_FaultError):
            old = self._read(self._record_path(manifest.path))
        record = ChecksumRecord(
            format=FORMAT_VERSION,
            path=str(manifest.path),
            identity=manifest.own_identity,
            files=files,
            origin=origin,
            table=_table_name(manifest),
            indexer=manifest.indexer,
        )
        if record != old:
            self._write(record)
            if old:
                self._delete_unused(old)

    def _write(self, record: ChecksumRecord) -> None:
        make_private(self._folder)
        write_durably(self._record_path(Path(record.path)), [msgspec.json.format(msgspec.json.encode(record))])
        sync_folder(self._folder)

    def _delete_unused(self, old: ChecksumRecord) -> None:
        records = self._all()
        if old.table and all(record.table != old.table for record in records):
            (self._folder / old.table).unlink(missing_ok=True)
            self._open_tables.pop(old.table, None)
        if old.indexer and all(record.indexer != old.indexer for record in records):
            with suppress(OSError):  # another user may have written it
                Path(old.indexer).unlink()

    def _start_table(self, manifest: Manifest, table: ChecksumTable) -> None:
        name = _table_name(manifest)
        if not (self._folder / name).exists():
            write_table(make_private(self._folder) / name, table)
            return
        shared = self._open_table(name)  # with another path to the same files
        if len(bytes(shared)) != table.values.nbytes or shared.contradicts(table.values.tobytes()):
            raise _FaultError(manifest.path, f"{manifest.path} is damaged or different: its weights' checksums fail")
        shared.record(0, table.values)

    def _open_table(self, name: str) -> BlockChecksums:
        path = self._folder / name
        if name not in self._open_tables or not path.exists():
            self._open_tables[name] = BlockChecksums(_read_table(path).values.tobytes(), path)
        return self._open_tables[name]


def _table_name(manifest: Manifest) -> str:
    """The name includes the reader's version, since another version may number the blocks differently."""
    return "" if manifest.checksums else f"{manifest.own_identity}-{manifest.reader_version}.blocks"


def _carry_over(earlier: Path | None, manifest: Manifest) -> ChecksumTable:
    """A table with the checksums that an earlier one has for the same places in the same files."""
    keys = Blocks(manifest).keys()
    return ChecksumTable(keys, _read_table(earlier).values_for(keys) if earlier else np.zeros(len(keys), "<u8"))


def _read_table(path: Path) -> ChecksumTable:
    with _reading(path, _LOST):
        return read_table(path)


def _pulled(manifest: Manifest, documents: dict[str, str], found: dict[str, str], is_needed: bool) -> PullRecord:
    """Damaged download metadata changes no answer, so it is an error only until its checksums have been recorded."""
    try:
        with _reading(manifest.path):
            return read_pulled(manifest, documents, found)
    except _FaultError:
        if is_needed:
            raise
        return PullRecord("", {})
