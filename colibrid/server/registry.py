"""The models that the daemon knows by name."""

import asyncio
import itertools
from contextlib import suppress
from pathlib import Path

import msgspec

from colibrid.common.errors import ColibriError, NameTakenError, UnknownModelError
from colibrid.common.name_list import write_names
from colibrid.formats.converted import CHECKSUMS_FILE
from colibrid.formats.folders import documents_at, is_current, is_gone, model_path, read_manifest
from colibrid.formats.indexer import with_indexer
from colibrid.formats.manifest import Manifest
from colibrid.formats.model_names import check_name, suggested_name
from colibrid.formats.pulled import delete_pulled
from colibrid.formats.tasks import context_of, task_of
from colibrid.ipc import protocol
from colibrid.storage.checksum_store import ChecksumStore, damage_error
from colibrid.storage.index import Index, Record


class Registry:
    def __init__(self, index: Index) -> None:
        self.records = {record.name: record for record in index.records()}
        self.checksums = ChecksumStore(index.folder.with_name("checksums"))
        self._index = index
        self._manifests: dict[str, Manifest] = {}
        self._list_names()

    def _list_names(self) -> None:
        write_names(self._index.folder.parent, self.records)

    def find(self, model: str | None) -> Record:
        """None means the model that last generated text, or else the only one that can."""
        if model is None:
            names = [name for name, record in self.records.items() if record.task == "generation"]
            only = names[0] if len(names) == 1 else None
            last = self._index.last_used()
            model = last if last in names else only
            if model is None:
                wanted = "a model that generates text" if self.records and not names else "a model"
                raise UnknownModelError(f"name {wanted}. `colibrid list` shows yours, and `colibrid pull` gets one")
        # A checkpoint's path means the checkpoint, never a rounded copy of it.
        pulled = [name for name, each in self.records.items() if each.pulled_from == model and model[0] != "/"]
        if len(pulled) > 1:
            raise ColibriError(f"{model} was pulled more than once. Name one of: {', '.join(sorted(pulled))}")
        record = self.records.get(pulled[0] if pulled else model)
        if record is None:
            known = f"Registered: {', '.join(self.records)}" if self.records else "`colibrid pull` gets one"
            raise UnknownModelError(f"no model is named {model!r}. {known}")
        return record

    def note_use(self, name: str) -> None:
        record = self.records.get(name)
        if record and record.task == "generation" and self._index.last_used() != name:
            self._index.set_last_used(name)

    def note_documents(self, name: str, documents: dict[str, str]) -> None:
        """Record what they say of the model's task and context. Whoever loads it reports any that are invalid."""
        if "config.json" in documents and name in self.records:
            with suppress(ColibriError):
                self._amend(self.records[name], task=task_of(documents), context=context_of(documents))

    async def note_unread_documents(self) -> None:
        """For the records that colibrid 0.1 wrote, or a rebuild of the index."""
        for record in [each for each in self.records.values() if each.context is None]:
            with suppress(ColibriError, OSError):
                documents = await asyncio.to_thread(documents_at, Path(record.path))
                if record.name in self.names_at(record.path):
                    self.note_documents(record.name, documents)

    async def add(self, request: protocol.Add) -> Record:
        path = await asyncio.to_thread(model_path, Path(request.path))
        manifest = await self._read(path, request.indexer)
        alike = [self.records[name] for name in self.names_of(manifest.identity)]
        moved = await asyncio.to_thread(lambda: [each.name for each in alike if is_gone(Path(each.path))])
        self._name_for(path, request.name, moved)  # Refuse a bad name before anything is recorded.
        for name in moved:
            await self._migrate(name)
        checked = await asyncio.to_thread(self.checksums.check, manifest)
        if request.must_be_intact:
            if checked.faults:
                raise damage_error(checked.faults, str(path))
            await asyncio.to_thread(self.checksums.record_files, manifest, checked)
        name = self._name_for(path, request.name, moved)
        old = self.records.get(name)
        if old and old.path != str(path):
            # It may be a copy, whose original is on a drive that is unplugged. So `rm` must not delete it.
            self._amend(old, owns_files=False, mirrors=[each for each in old.mirrors if each != manifest.folder])
        record = self._store(name, manifest)
        template = record.chat_template if request.chat_template is None else request.chat_template
        origin = {"pulled_from": request.pulled_from, "owns_files": True} if request.pulled_from else {}
        self._amend(record, chat_template=template, **origin)
        self.note_documents(name, checked.documents)
        record = self.records[name]
        if old and not checked.faults:
            await self._forget_if_unnamed(old.path)
        return record

    async def _read(self, path: Path, indexer: str | None = None) -> Manifest:
        """Read a manifest, unless the indexed one is current: a path is added at every use, and reading is slow."""
        known = None
        for name in self.names_at(str(path)):
            known = self._indexed(name)
            await self._migrate(name)

        def read() -> Manifest:
            if known and indexer is None and is_current(known) and known.indexer == self.checksums.indexer_of(known):
                return known
            manifest = read_manifest(model_path(path), may_be_partial=True)
            added = indexer or self.checksums.indexer_of(manifest) or (known.indexer if known else "")
            return with_indexer(manifest, Path(added)) if added else manifest

        return await asyncio.to_thread(read)

    async def _migrate(self, name: str) -> None:
        indexed = self._indexed(name)
        if indexed.checksums and CHECKSUMS_FILE not in indexed.stamps:
            await asyncio.to_thread(self.checksums.migrate, indexed)

    def names_at(self, path: str) -> list[str]:
        return [name for name, record in self.records.items() if record.path == path]

    def names_of(self, identity: str) -> list[str]:
        return [name for name, record in self.records.items() if record.identity == identity]

    def mirrors_of(self, identity: str) -> list[str]:
        """Names for the same weights share one cache, and so their mirrors."""
        return list(dict.fromkeys(each for name in self.names_of(identity) for each in self.records[name].mirrors))

    def set_mirrors(self, record: Record, mirrors: list[str]) -> Record:
        relative = [mirror for mirror in mirrors if not Path(mirror).is_absolute() or "\0" in mirror]
        if relative:
            raise ColibriError(f"a mirror needs an absolute path, not {relative[0]!r}")
        # This path may be a mirror for another name of the same weights. The caller isn't shown that, so keep it.
        if record.path in self.mirrors_of(record.identity):
            mirrors = [*mirrors, record.path]
        for name in self.names_of(record.identity):
            self._amend(self.records[name], mirrors=list(dict.fromkeys(mirrors)))
        return self.records[record.name]

    def _name_for(self, path: Path, wanted: str | None, moved: list[str]) -> str:
        if wanted is None:
            stem = suggested_name(path)
            numbered = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
            free = (name for name in numbered if name not in self.records)
            return next(itertools.chain(self.names_at(str(path)), moved, free))
        old = self.records.get(check_name(wanted))
        if old and old.path != str(path) and wanted not in moved:
            raise NameTakenError(wanted, old.path)
        return wanted

    def _store(self, name: str, manifest: Manifest) -> Record:
        """Index a manifest under a name. The name's template, origin and mirrors stay when its files change."""
        old = self.records.get(name)
        if old and (self._indexed(name) is manifest or self._indexed(name) == manifest):
            return old
        record = Record.of(name, manifest)
        if old:
            record.chat_template = old.chat_template
            record.pulled_from = old.pulled_from
            record.mirrors = old.mirrors
            record.owns_files = old.owns_files
            record.task, record.context = old.task, old.context
        else:
            record.mirrors = self.mirrors_of(manifest.identity)
        self._index.put(record, manifest)
        self.records[name] = record
        self._manifests[name] = manifest
        self._list_names()
        return record

    def _amend(self, record: Record, **changes: object) -> Record:
        amended = msgspec.structs.replace(record, **changes)
        if amended != record:
            self._index.put_record(amended)
            self.records[record.name] = amended
        return amended

    def _indexed(self, name: str) -> Manifest:
        if name not in self._manifests:
            self._manifests[name] = self._index.manifest(name)
        return self._manifests[name]

    async def manifest(self, record: Record) -> Manifest:
        """The model's manifest. Changed files are indexed again, which also finds any that is missing or short."""
        manifest = await self._read(Path(record.path))
        for name in self.names_at(record.path):
            self._store(name, manifest)
        return manifest

    async def remove(self, record: Record) -> None:
        """Pulled files are deleted with their last name. The name goes last, so that a failure can be retried."""
        if record.owns_files and record.pulled_from is not None:
            others = (each for each in self.records.values() if each.path == record.path and each.name != record.name)
            if next_owner := next(others, None):
                self._amend(next_owner, pulled_from=record.pulled_from, owns_files=True)
            else:
                await asyncio.to_thread(delete_pulled, Path(record.path), record.pulled_from)
        self._index.delete(record.name)
        self.records.pop(record.name, None)
        self._manifests.pop(record.name, None)
        self._list_names()
        await self._forget_if_unnamed(record.path)

    async def _forget_if_unnamed(self, path: str) -> None:
        if not self.names_at(path):
            await asyncio.to_thread(self.checksums.forget, Path(path))
