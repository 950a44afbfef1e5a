"""The models that the daemon knows by name."""

import asyncio
import itertools
import stat
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec

from colibrid import protocol
from colibrid.errors import ColibriError, NameTakenError, UnknownModelError
from colibrid.formats.blocks import Blocks
from colibrid.formats.converted import CHECKSUMS_FILE
from colibrid.formats.folders import is_current, model_path, read_manifest
from colibrid.formats.manifest import Manifest
from colibrid.formats.pulled import delete_pulled
from colibrid.index import Index, Record
from colibrid.model_names import check_name, suggested_name


def _is_gone(record: Record) -> bool:
    """A mount point stays when its files are moved. Files that we can't reach may still be there."""
    path = Path(record.path)
    try:
        (path / "config.json" if stat.S_ISDIR(path.stat().st_mode) else path).stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


class Registry:
    def __init__(self, index: Index) -> None:
        self.records = {record.name: record for record in index.records()}
        self._index = index
        self._manifests: dict[str, Manifest] = {}
        self._arriving: dict[str, bytes] = {}  # checksums, until their last part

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
        path = await asyncio.to_thread(model_path, Path(request.path))
        manifest = await self._read(path)
        alike = [self.records[name] for name in self.names_of(manifest.identity)]
        moved = await asyncio.to_thread(lambda: [each.name for each in alike if _is_gone(each)])
        name = self._name_for(path, moved) if request.name is None else check_name(request.name)
        if (old := self.records.get(name)) and old.path != str(path):
            if name not in moved:
                raise NameTakenError(name, old.path)
            # It may be a copy, whose original is on a drive that is unplugged. So `rm` must not delete it.
            self._amend(old, owns_files=False, mirrors=[each for each in old.mirrors if each != manifest.folder])
        record = self._store(name, manifest)
        template = record.chat_template if request.chat_template is None else request.chat_template
        origin = {"pulled_from": request.pulled_from, "owns_files": True} if request.pulled_from else {}
        return self._amend(record, chat_template=template, **origin)

    async def _read(self, path: Path) -> Manifest:
        """A path is added each time that it is used, and the headers of a large model take seconds to read."""
        known = next((self._indexed(name) for name, each in self.records.items() if each.path == str(path)), None)
        if known is not None and await asyncio.to_thread(is_current, known):
            return known
        return await asyncio.to_thread(read_manifest, path)

    def names_of(self, identity: str) -> list[str]:
        return [name for name, record in self.records.items() if record.identity == identity]

    def mirrors_of(self, identity: str) -> list[str]:
        """Names for the same weights share one cache, and so their mirrors."""
        return list(dict.fromkeys(each for name in self.names_of(identity) for each in self.records[name].mirrors))

    def set_mirrors(self, record: Record, mirrors: list[str]) -> Record:
        if relative := [mirror for mirror in mirrors if not Path(mirror).is_absolute() or "\0" in mirror]:
            raise ColibriError(f"a mirror needs an absolute path, not {relative[0]!r}")
        for name in self.names_of(record.identity):
            self._amend(self.records[name], mirrors=list(dict.fromkeys(mirrors)))
        return self.records[record.name]

    async def add_checksums(
        self, record: Record, request: protocol.SetChecksums, before_replacing: Callable[[Record], Awaitable[None]]
    ) -> None:
        manifest = await self.manifest(record)
        if manifest.identity != request.identity:
            raise ColibriError(f"the files in {record.path} changed while they were read. Try again")
        if CHECKSUMS_FILE in manifest.stamps:
            raise ColibriError(f"{record.name} has the checksums that `pull` gave it")
        needed = (await asyncio.to_thread(Blocks, manifest)).checksum_bytes
        earlier = self._arriving.pop(record.name, b"") if request.start else b""
        if len(earlier) != request.start or len(checksums := earlier + request.data) > needed:
            raise ColibriError(f"these are not the next of the checksums of {record.name}")
        if len(checksums) < needed:
            self._arriving[record.name] = checksums
            return
        if manifest.checksums not in (b"", checksums):  # what is cached may be the old weights, from a mirror
            await before_replacing(record)
        for name in self.names_of(manifest.identity):
            self._store(name, msgspec.structs.replace(self._indexed(name), checksums=checksums))

    def _name_for(self, path: Path, moved: list[str]) -> str:
        stem = suggested_name(path)
        known = (record.name for record in self.records.values() if record.path == str(path))
        numbered = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
        return next(itertools.chain(known, moved, (name for name in numbered if name not in self.records)))

    def _store(self, name: str, manifest: Manifest) -> Record:
        """What the user has said of a name stays when its files change."""
        old = self.records.get(name)
        manifest.checksums = manifest.checksums or self._inherited_checksums(name, manifest)
        if old and (self._indexed(name) is manifest or self._indexed(name) == manifest):
            return old
        size = sum(stamp.size for stamp in manifest.stamps.values())
        facts = (str(manifest.path), manifest.identity, manifest.family, manifest.quant, size, len(manifest.experts))
        said = (
            (old.chat_template, old.pulled_from, old.mirrors)
            if old
            else (None, None, self.mirrors_of(manifest.identity))
        )
        record = Record(name, *facts, *said)
        record.warnings, record.owns_files = manifest.warnings, bool(old and old.owns_files)
        had_checksums = bool(old and (old.has_lost_checksums or self._indexed(name).checksums))
        record.has_lost_checksums = had_checksums and not manifest.checksums
        self._index.put(record, manifest)
        self.records[name], self._manifests[name] = record, manifest
        return record

    def _inherited_checksums(self, name: str, manifest: Manifest) -> bytes:
        """Files that keep their layout keep their checksums, or damage would pass for a new model."""
        for known in map(self._indexed, [*self.names_of(manifest.identity), *({name} & self.records.keys())]):
            if known.checksums and (known.dense, known.experts) == (manifest.dense, manifest.experts):
                return known.checksums
        return b""

    def _amend(self, record: Record, **changes: object) -> Record:
        if (amended := msgspec.structs.replace(record, **changes)) != record:
            self._index.put_record(amended)
            self.records[record.name] = amended
        return amended

    def _indexed(self, name: str) -> Manifest:
        if name not in self._manifests:
            self._manifests[name] = self._index.manifest(name)
        return self._manifests[name]

    async def manifest(self, record: Record) -> Manifest:
        """Indexed again if the files have changed, which also finds one that is missing or short."""
        manifest = self._indexed(record.name)
        if not await asyncio.to_thread(is_current, manifest):
            manifest = await asyncio.to_thread(lambda: read_manifest(model_path(Path(record.path))))
            if record.name in self.records and self.records[record.name].path == record.path:
                self._store(record.name, manifest)
        return manifest

    async def remove(self, record: Record) -> None:
        """Pulled files go with their last name. The name goes last, so that a failure can be tried again."""
        if record.owns_files and record.pulled_from is not None:
            others = (each for each in self.records.values() if each.path == record.path and each.name != record.name)
            if heir := next(others, None):
                self._amend(heir, pulled_from=record.pulled_from, owns_files=True)
            else:
                await asyncio.to_thread(delete_pulled, Path(record.path), record.pulled_from)
        self._index.delete(record.name)
        self.records.pop(record.name, None)
        self._manifests.pop(record.name, None)
