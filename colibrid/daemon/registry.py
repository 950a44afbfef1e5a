"""The models that the daemon knows by name."""

import asyncio
import itertools
from pathlib import Path

from colibrid import protocol
from colibrid.errors import ColibriError, NameTakenError, UnknownModelError
from colibrid.formats.converted import delete_converted
from colibrid.formats.folders import check_name, model_folder, read_manifest, suggested_name
from colibrid.formats.manifest import Manifest
from colibrid.index import Index, Record


class Registry:
    def __init__(self, index: Index) -> None:
        self.records = {record.name: record for record in index.records()}
        self._index = index
        self._manifests: dict[str, Manifest] = {}

    def find(self, model: str | None) -> Record:
        if model is None:
            only = next(iter(self.records)) if len(self.records) == 1 else None
            last = self._index.last_used()
            model = last if last in self.records else only
            if model is None:
                raise UnknownModelError("name a model. `colibrid list` shows yours, and `colibrid pull` gets one")
        # A checkpoint's path means the checkpoint, never a rounded copy of it.
        pulled = [name for name, each in self.records.items() if each.pulled_from == model and model[0] != "/"]
        if len(pulled) > 1:
            raise ColibriError(f"{model} was pulled more than once. Name one of: {', '.join(sorted(pulled))}")
        record = self.records.get(pulled[0] if pulled else model)
        if record is None:
            known = f"Registered: {', '.join(self.records)}" if self.records else "`colibrid pull` gets one"
            raise UnknownModelError(f"no model is named {model!r}. {known}")
        return record

    def note_use(self, record: Record) -> None:
        if self._index.last_used() != record.name:
            self._index.set_last_used(record.name)

    async def add(self, request: protocol.Add) -> Record:
        folder = await asyncio.to_thread(model_folder, Path(request.path))
        manifest = await asyncio.to_thread(read_manifest, folder)
        name = self._name_for(folder) if request.name is None else check_name(request.name)
        old = self.records.get(name)
        if old and old.path != str(folder):
            raise NameTakenError(name, old.path)
        template = old.chat_template if old and request.chat_template is None else request.chat_template
        return self._store(name, manifest, template, request.pulled_from or (old.pulled_from if old else None))

    def _name_for(self, folder: Path) -> str:
        stem = suggested_name(folder)
        known = (record.name for record in self.records.values() if record.path == str(folder))
        numbered = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
        return next(itertools.chain(known, (name for name in numbered if name not in self.records)))

    def _store(self, name: str, manifest: Manifest, template: str | None, pulled_from: str | None) -> Record:
        size = sum(stamp.size for stamp in manifest.stamps.values())
        facts = (manifest.folder, manifest.identity, manifest.family, manifest.quant, size, len(manifest.experts))
        record = Record(name, *facts, chat_template=template, pulled_from=pulled_from)
        self._index.put(record, manifest)
        self.records[name], self._manifests[name] = record, manifest
        return record

    def _indexed(self, name: str) -> Manifest:
        if name not in self._manifests:
            self._manifests[name] = self._index.manifest(name)
        return self._manifests[name]

    async def manifest(self, record: Record) -> Manifest:
        """Indexed again if the files have changed, which also finds one that is missing or short."""
        manifest = self._indexed(record.name)
        if not await asyncio.to_thread(manifest.is_current):
            manifest = await asyncio.to_thread(lambda: read_manifest(model_folder(Path(record.path))))
            if self.records.get(record.name) is record:
                self._store(record.name, manifest, record.chat_template, record.pulled_from)
        return manifest

    async def remove(self, record: Record) -> None:
        """Pulled files go with their last name. The name goes last, so that a failure can be tried again."""
        if record.pulled_from is not None:
            others = (each for each in self.records.values() if each.path == record.path and each is not record)
            if heir := next(others, None):
                self._store(heir.name, self._indexed(heir.name), heir.chat_template, record.pulled_from)
            else:
                await asyncio.to_thread(delete_converted, Path(record.path), record.pulled_from)
        self._index.delete(record.name)
        self.records.pop(record.name, None)
        self._manifests.pop(record.name, None)
