"""The index as the daemon uses it: checked before each use, backed up, and rebuilt when it is found damaged."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import lmdb
import msgspec

from colibrid.common.errors import ColibriError
from colibrid.common.home import make_private
from colibrid.formats.manifest import FileStamp
from colibrid.policy.prefixes import KVBlock
from colibrid.server.index_rebuilding import rebuild
from colibrid.storage.index import Index
from colibrid.storage.index_backup import backup_path, write_backup
from colibrid.storage.index_damage import (
    CHECKSUM_FILE,
    DATA_FILE,
    LOCK_FILE,
    find_damage,
    matches_checksum,
    record_checksum,
)

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_BROKEN_PAGES = (
    lmdb.BadTxnError,
    lmdb.CorruptedError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageNotFoundError,
    lmdb.PanicError,
)
_DAMAGE = (*_BROKEN_PAGES, msgspec.DecodeError, ValueError)  # the last two for a value that makes no sense


def _guarded(
    method: Callable[Concatenate[Index, P], T], backs_up: bool = False
) -> Callable[Concatenate["GuardedIndex", P], T]:
    def call(index: "GuardedIndex", /, *arguments: P.args, **options: P.kwargs) -> T:
        return index.use(lambda: method(index, *arguments, **options), backs_up)

    return call


class GuardedIndex(Index):
    """One thread uses it at a time, so any change to its files between two uses must come from outside."""

    def __init__(self, folder: Path, models: Path) -> None:
        self._folder = folder
        self._models = models
        self._lock = threading.RLock()
        self._kv_roots: dict[bytes, str] = {}
        # The files' state after our last use, or None while the index is closed.
        self._left_as: tuple[FileStamp, int] | None = None
        self._open(problem=None)

    def _file_state(self) -> tuple[FileStamp, int] | None:
        with suppress(OSError):
            return FileStamp.of((self._folder / DATA_FILE).stat()), (self._folder / LOCK_FILE).stat().st_size
        return None

    def _open(self, problem: str | None) -> None:
        make_private(self._folder)
        problem = problem or find_damage(self._folder) or self._try_opening()
        if problem:
            rebuild(self._folder, self._models, problem)
            if problem := self._try_opening():
                raise ColibriError(f"the index {problem}. Move {backup_path(self._folder)} away, and try again")

    def _try_opening(self) -> str | None:
        """Returns the damage that it met, if any."""
        was_closed_cleanly = matches_checksum(self._folder)
        try:
            super().__init__(self._folder)
            self._left_as = self._file_state()
            (self._folder / CHECKSUM_FILE).unlink(missing_ok=True)
            self._kv_roots = {block.parent: block.identity for block in super().kv_blocks() if not block.number}
            if not was_closed_cleanly:
                for record in super().records():  # Read it all, so that damage never replaces a good backup.
                    super().manifest(record.name)
                    super().history(record.name)
                    super().defaults(record.name)
                self._back_up()
        except (ColibriError, *_DAMAGE) as error:
            self._shut()
            if isinstance(error, ColibriError) and not isinstance(error.__cause__, _DAMAGE):
                raise
            return self._describe(error.__cause__ or error)
        return None

    def _describe(self, error: BaseException) -> str:
        return f"{self._folder / DATA_FILE} is damaged: {error}"

    def _shut(self) -> None:
        if self._left_as:
            with suppress(OSError):  # the lock file is mapped too, and closing touches it
                os.truncate(self._folder / LOCK_FILE, self._left_as[1])
            super().close()
            self._left_as = None

    def _back_up(self) -> bool:
        try:
            write_backup(self._folder, self._env, self._kv_roots)
        except ColibriError as error:
            log.warning("the index's backup is out of date: %s", error)
            return False
        return True

    def use(self, work: Callable[[], T], backs_up: bool) -> T:
        with self._lock:
            if not self._left_as or self._file_state() != self._left_as:
                self._shut()
                self._open(problem=None)
            try:
                return self._run(work, backs_up)
            except UnicodeEncodeError:
                raise  # a name that isn't UTF-8 is the request's fault
            except _DAMAGE as error:
                self._shut()
                self._open(self._describe(error))
                return self._run(work, backs_up)

    def _run(self, work: Callable[[], T], backs_up: bool) -> T:
        try:
            result = work()
        finally:
            self._left_as = self._file_state() or self._left_as
        if backs_up:
            self._back_up()
        return result

    # Users' settings and atlases are backed up at once. Heat changes all the time, so it waits for the next backup.
    put = _guarded(Index.put, backs_up=True)
    put_record = _guarded(Index.put_record, backs_up=True)
    put_atlas = _guarded(Index.put_atlas, backs_up=True)
    put_defaults = _guarded(Index.put_defaults, backs_up=True)
    delete = _guarded(Index.delete, backs_up=True)
    records = _guarded(Index.records)
    manifest = _guarded(Index.manifest)
    history = _guarded(Index.history)
    put_history = _guarded(Index.put_history)
    atlas = _guarded(Index.atlas)
    defaults = _guarded(Index.defaults)
    kv_blocks = _guarded(Index.kv_blocks)
    delete_kv_blocks = _guarded(Index.delete_kv_blocks)
    last_used = _guarded(Index.last_used)
    set_last_used = _guarded(Index.set_last_used)

    def put_kv_blocks(self, blocks: list[KVBlock]) -> None:
        """A model's first root key is backed up at once. Later ones are not, since every new salt brings another."""
        roots = {block.parent: block.identity for block in blocks if not block.number}

        def put() -> None:
            self._kv_roots |= roots
            Index.put_kv_blocks(self, blocks)

        with self._lock:
            self.use(put, backs_up=any(identity not in self._kv_roots.values() for identity in roots.values()))

    def close(self) -> None:
        with self._lock:
            is_intact = False
            if self._left_as and self._file_state() == self._left_as:
                with suppress(*_DAMAGE):  # the next start finds it
                    is_intact = self._back_up()
            self._shut()
            if is_intact:
                with suppress(ColibriError, OSError):  # the next start then checks its structure instead
                    record_checksum(self._folder)
