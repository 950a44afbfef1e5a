"""The LMDB index: the registered models, their defaults, their experts' places and heat, atlases, and saved KV blocks.

Only the daemon opens it.
"""

import struct
from contextlib import ExitStack
from pathlib import Path

import lmdb
import msgspec
import numpy as np

from colibrid.common.documents import Versioned, require_format
from colibrid.common.errors import ColibriError
from colibrid.common.model_defaults import ModelDefaults
from colibrid.common.tasks import Task
from colibrid.formats.manifest import Expert, Manifest
from colibrid.ipc.protocol import Atlas, Topic
from colibrid.policy.heat import History
from colibrid.policy.prefixes import KVBlock

FORMAT_VERSION = 1
DEFAULTS_FORMAT_VERSION = 2  # It added image_tokens.
# Address space, not disk. Resizing later would invalidate open transactions.
_MAP_BYTES = 1 << 34


class Record(msgspec.Struct):
    """What `list` shows of a model, without reading its manifest."""

    name: str
    path: str
    identity: str
    family: str
    quant: str
    size_bytes: int
    expert_count: int
    chat_template: str | None = None
    pulled_from: str | None = None
    mirrors: list[str] = []
    warnings: list[str] = []
    owns_files: bool = False  # `pull` wrote them at this very path, so `rm` deletes them
    # These follow from its documents, as of when those were last read.
    task: Task = "generation"
    context: int | None = None

    @classmethod
    def of(cls, name: str, manifest: Manifest) -> "Record":
        """With all that the manifest tells, and nothing that the user has set."""
        return cls(
            name=name,
            path=str(manifest.path),
            identity=manifest.identity,
            family=manifest.family,
            quant=manifest.quant,
            size_bytes=sum(stamp.size for stamp in manifest.stamps.values()),
            expert_count=len(manifest.experts),
            warnings=manifest.warnings,
        )


class _StoredDefaults(Versioned):
    defaults: ModelDefaults


class _StoredHistory(msgspec.Struct):
    tokens: float
    rates: bytes  # float32


class _StoredAtlas(msgspec.Struct):
    saved_at: float
    topics: list[tuple[str, int, bytes]]


# A block's parent, user, identity, number, tokens, size and time of last use.
class _KVRow(msgspec.Struct, array_like=True):
    parent: bytes
    uid: int
    identity: str
    number: int
    tokens: bytes
    nbytes: int
    used_at: float
    snapshot_at: int = 0  # colibrid 0.1's rows end before this


def _prefix(name: str) -> bytes:
    return name.encode() + b"\0"


def _delete_under(cursor: lmdb.Cursor, prefix: bytes) -> None:
    while cursor.set_range(prefix) and cursor.key()[: len(prefix)] == prefix:
        cursor.delete()


class Index:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            with ExitStack() as on_failure:
                self._env = on_failure.enter_context(lmdb.open(str(folder), _MAP_BYTES, max_dbs=16, mode=0o700))
                self._meta = self._env.open_db(b"meta")
                with self._env.begin(self._meta, write=True) as transaction:
                    transaction.put(b"version", b"%d" % FORMAT_VERSION, overwrite=False)
                    require_format(int(transaction.get(b"version") or 0), FORMAT_VERSION, folder)
                self._records = self._env.open_db(b"records")
                self._manifests = self._env.open_db(b"manifests")
                self._experts = self._env.open_db(b"experts")
                self._heat = self._env.open_db(b"heat")
                self._atlas = self._env.open_db(b"atlas")
                self._defaults = self._env.open_db(b"defaults")
                self._kv = self._env.open_db(b"kv")
                on_failure.pop_all()
        except lmdb.Error as error:
            raise ColibriError(
                f"can't open the index: {error}. Move it away, and `colibrid add` your models"
            ) from error

    def records(self) -> list[Record]:
        with self._env.begin(self._records) as transaction:
            return [msgspec.msgpack.decode(value, type=Record) for _, value in transaction.cursor()]

    def manifest(self, name: str) -> Manifest:
        prefix = _prefix(name)
        with self._env.begin() as transaction:
            manifest = msgspec.msgpack.decode(transaction.get(name.encode(), db=self._manifests) or b"", type=Manifest)
            cursor = transaction.cursor(self._experts)
            cursor.set_range(prefix)
            while cursor.key()[: len(prefix)] == prefix:
                manifest.experts.append(msgspec.msgpack.decode(cursor.value(), type=Expert))
                cursor.next()
        return manifest

    def put(self, record: Record, manifest: Manifest) -> None:
        key = record.name.encode()
        encode = msgspec.msgpack.encode
        with self._env.begin(write=True) as transaction:
            self._delete(transaction, record.name)
            transaction.put(key, encode(record), db=self._records)
            transaction.put(key, encode(msgspec.structs.replace(manifest, experts=[])), db=self._manifests)
            for expert in manifest.experts:
                place = struct.pack(">II", expert.layer, expert.index)
                transaction.put(_prefix(record.name) + place, encode(expert), db=self._experts)

    def put_record(self, record: Record) -> None:
        with self._env.begin(self._records, write=True) as transaction:
            transaction.put(record.name.encode(), msgspec.msgpack.encode(record))

    def delete(self, name: str) -> None:
        with self._env.begin(write=True) as transaction:
            self._delete(transaction, name)
            transaction.delete(name.encode(), db=self._heat)
            transaction.delete(name.encode(), db=self._defaults)
            _delete_under(transaction.cursor(self._atlas), _prefix(name))

    def _delete(self, transaction: lmdb.Transaction, name: str) -> None:
        transaction.delete(name.encode(), db=self._records)
        transaction.delete(name.encode(), db=self._manifests)
        _delete_under(transaction.cursor(self._experts), _prefix(name))

    def defaults(self, name: str) -> ModelDefaults:
        with self._env.begin(self._defaults) as transaction:
            value = transaction.get(name.encode())
        if value is None:
            return ModelDefaults()
        found = msgspec.msgpack.decode(value, type=Versioned).format
        require_format(found, DEFAULTS_FORMAT_VERSION, f"the record of {name}'s defaults")
        return msgspec.msgpack.decode(value, type=_StoredDefaults).defaults

    def put_defaults(self, name: str, defaults: ModelDefaults) -> None:
        value = msgspec.msgpack.encode(_StoredDefaults(DEFAULTS_FORMAT_VERSION, defaults))
        with self._env.begin(write=True) as transaction:
            if transaction.get(name.encode(), db=self._records):  # it may have been removed meanwhile
                transaction.put(name.encode(), value, db=self._defaults)

    def history(self, name: str) -> History | None:
        with self._env.begin(self._heat) as transaction:
            value = transaction.get(name.encode())
            if value is None:
                return None
            stored = msgspec.msgpack.decode(value, type=_StoredHistory)
        return History(np.frombuffer(stored.rates, "<f4").astype(np.float64), stored.tokens)

    def put_history(self, names: list[str], history: History) -> None:
        value = msgspec.msgpack.encode(_StoredHistory(history.tokens, history.rates.astype("<f4").tobytes()))
        with self._env.begin(write=True) as transaction:
            for key in map(str.encode, names):
                if transaction.get(key, db=self._records):  # it may have been removed meanwhile
                    transaction.put(key, value, db=self._heat)

    def atlas(self, name: str, uid: int) -> Atlas | None:
        with self._env.begin(self._atlas) as transaction:
            value = transaction.get(_prefix(name) + b"%d" % uid)
            if value is None:
                return None
            stored = msgspec.msgpack.decode(value, type=_StoredAtlas)
        return Atlas([Topic(*topic) for topic in stored.topics], stored.saved_at)

    def put_atlas(self, names: list[str], uid: int, atlas: Atlas) -> None:
        stored = _StoredAtlas(atlas.saved_at, [(each.name, each.tokens, each.counts) for each in atlas.topics])
        with self._env.begin(write=True) as transaction:
            for name in names:
                if transaction.get(name.encode(), db=self._records):
                    transaction.put(_prefix(name) + b"%d" % uid, msgspec.msgpack.encode(stored), db=self._atlas)

    def kv_blocks(self) -> list[KVBlock]:
        with self._env.begin(self._kv) as transaction:
            rows = [(bytes(key), msgspec.msgpack.decode(value, type=_KVRow)) for key, value in transaction.cursor()]
        return [KVBlock(key, **msgspec.structs.asdict(row), is_saved=True) for key, row in rows]

    def put_kv_blocks(self, blocks: list[KVBlock]) -> None:
        with self._env.begin(self._kv, write=True) as transaction:
            for each in blocks:
                row = _KVRow(*(getattr(each, name) for name in _KVRow.__struct_fields__))
                transaction.put(each.key, msgspec.msgpack.encode(row))

    def delete_kv_blocks(self, blocks: list[KVBlock]) -> None:
        with self._env.begin(self._kv, write=True) as transaction:
            for block in blocks:
                transaction.delete(block.key)

    def last_used(self) -> str | None:
        with self._env.begin(self._meta) as transaction:
            return bytes(transaction.get(b"last_used") or b"").decode() or None

    def set_last_used(self, name: str) -> None:
        with self._env.begin(self._meta, write=True) as transaction:
            transaction.put(b"last_used", name.encode())

    def close(self) -> None:
        self._env.close()
