"""One machine's files of a model: telling them by their content, reading them, and filling a partial copy."""

import fcntl
import functools
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import xxhash

from colibrid.cluster.extents import Extent, batches, read_extents
from colibrid.common.durable import write_durably
from colibrid.common.errors import ColibriError
from colibrid.common.home import find_home, make_private
from colibrid.formats import downloads, partial_copies
from colibrid.formats.checkpoint import SHARD_INDEX
from colibrid.formats.checksums import BlockChecksums
from colibrid.formats.folders import documents_for
from colibrid.formats.manifest import DOCUMENTS
from colibrid.formats.partial_copies import PartialMetadata
from colibrid.formats.registered import blocks_of, send_checksums
from colibrid.formats.stages import depth_of
from colibrid.ipc import protocol
from colibrid.ipc.connection import Connection
from colibrid.ipc.launch import own_command


class Skeleton(NamedTuple):
    """All of a model but its weights."""

    metadata: PartialMetadata
    first_file: str
    files: dict[str, tuple[int, bytes]]  # each one's size, and its header, or all of a small one
    checksums: bytes


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two clients may fetch at once."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _write_metadata(folder: Path, metadata: PartialMetadata) -> None:
    write_durably(folder / partial_copies.METADATA_FILE, [msgspec.json.encode(metadata), b"\n"])


def _first_bytes(path: Path, nbytes: int) -> bytes:
    with path.open("rb") as file:
        return file.read(nbytes)


class ModelFiles:
    def __init__(self, connection: Connection, info: protocol.ModelInfo) -> None:
        self.name = info.name
        self._connection = connection
        path = Path(info.path)
        self.folder = path if path.is_dir() else path.parent
        with _locked(self.folder):
            self._inspect()
        self.manifest = manifest = self.blocks.manifest
        tensors = [*manifest.dense.values(), *(x for expert in manifest.experts for x in expert.matrices.values())]
        files = {tensor.file for tensor in tensors + [x for parts in manifest.tables.values() for x in parts]}
        self._paths = {manifest.headers[file].value: self.folder / file for file in files}
        self._config = documents_for(manifest)["config.json"].encode()

    def _inspect(self) -> None:
        details = self._connection.ask(protocol.Inspect(self.name), protocol.Details)
        if details.faults:
            raise ColibriError(f"{details.faults[0].detail}. `colibrid verify {self.name}` says how to mend that")
        self.blocks = blocks_of(details, may_be_partial=True)

    @classmethod
    def create(cls, connection: Connection, name: str, skeleton: Skeleton) -> Self:
        """Make a partial copy with no layer, and register it. If one was begun, it keeps what it has."""
        folder = make_private(find_home().models / name)
        with _locked(folder):
            begun = partial_copies.read_metadata(folder)
            if begun.weights != skeleton.metadata.weights if begun else any(folder.iterdir()):
                raise ColibriError(f"{folder} is in the way of its layers of {name}. Move it or delete it")
            if not begun:  # It comes first, so that nothing ever takes the holes for weights.
                _write_metadata(folder, skeleton.metadata)
            for file, (size, start) in skeleton.files.items():
                path = folder / file
                if not path.exists() or path.stat().st_size != size:
                    path.parent.mkdir(exist_ok=True)
                    write_durably(path, [start])
                    os.truncate(path, size)
            indexer = skeleton.metadata.indexer and str(
                folder / partial_copies.INDEXER_FOLDER / skeleton.metadata.indexer
            )
            path = folder / skeleton.first_file
            request = protocol.Add(str(path), name, pulled_from=partial_copies.SOURCE, indexer=indexer or None)
            info = connection.ask(request, protocol.ModelInfo)
        files = cls(connection, info)
        files.blocks.checksums = BlockChecksums(skeleton.checksums)
        send_checksums(connection, name, files.blocks)
        return files

    @property
    def partial(self) -> PartialMetadata | None:
        return partial_copies.read_metadata(self.folder)

    @property
    def layers(self) -> frozenset[int]:
        """Those that it holds. The one after the last is the embeddings and the head."""
        partial = self.partial
        return frozenset(partial.layers if partial else range(depth_of(self.manifest) + 1))

    @property
    def structure(self) -> str:
        """The same for files with the same config and headers, whatever their weights."""
        return xxhash.xxh3_128_hexdigest(self._config + repr(sorted(self._paths)).encode())

    @functools.cached_property
    def weights(self) -> str:
        """The same for models that give the same answers. One that is served in place may have to be read for it."""
        if partial := self.partial:
            return partial.weights
        if not self.blocks.checksums.is_complete:
            command = own_command("verify", self.name, "--socket", str(self._connection.path))
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=False)
            self._inspect()
        if not self.blocks.checksums.is_complete:
            raise ColibriError(f"{self.name} can't be read whole. `colibrid verify {self.name}` says why")
        indexer = Path(self.manifest.indexer).name.encode()
        return xxhash.xxh3_128_hexdigest(self._config + indexer + bytes(self.blocks.checksums))

    @property
    def hub(self) -> tuple[str, str] | None:
        """The repository and the commit that `pull` downloaded these very files from."""
        if (self.folder / downloads.METADATA_FILE).exists():
            metadata = downloads.read_metadata(self.folder)
            if self.manifest.first_file in metadata.files:
                return metadata.source.partition(":")[0], metadata.revision
        partial = self.partial
        return partial.hub if partial else None

    def skeleton(self) -> Skeleton:
        manifest = self.manifest
        files = {}
        for name in [] if manifest.first_file else [*DOCUMENTS, SHARD_INDEX]:
            if (self.folder / name).exists():
                data = (self.folder / name).read_bytes()
                files[name] = (len(data), data)
        for name, stamp in manifest.stamps.items():
            files[name] = (stamp.size, _first_bytes(self.folder / name, manifest.headers[name].nbytes))
        added = files.pop(manifest.indexer, None)
        indexer = Path(manifest.indexer).name
        metadata = PartialMetadata(partial_copies.FORMAT_VERSION, self.weights, [*files], indexer, self.hub, [])
        if added:
            files[f"{partial_copies.INDEXER_FOLDER}/{indexer}"] = added
        return Skeleton(metadata, manifest.first_file, files, bytes(self.blocks.checksums))

    def _read_range(self, file: int, offset: int, nbytes: int) -> bytes:
        with self._paths[file].open("rb") as opened:
            data = os.pread(opened.fileno(), nbytes, offset)
            os.posix_fadvise(opened.fileno(), offset, nbytes, os.POSIX_FADV_DONTNEED)
        return data

    def read(self, extents: list[Extent]) -> list[bytes]:
        """They are checked where they are written."""
        return read_extents(extents, self._read_range)

    def download(self, extents: list[Extent], hub: tuple[str, str]) -> list[bytes]:
        from colibrid.hub.files import HubFiles

        files = functools.cache(HubFiles)(*hub)
        remote = {Path(name).name: name for name in files.names}

        def read(file: int, offset: int, nbytes: int) -> bytes:
            if self._paths[file].name not in remote:
                raise ColibriError(f"no machine has {self._paths[file].name}, and {files.name} hasn't either")
            return files.read_range(remote[self._paths[file].name], offset, nbytes)

        return read_extents(extents, read)

    def lacking(self, extents: list[Extent]) -> list[Extent]:
        """Those that are not on the drive, or not intact."""
        found = (pair for batch in batches(extents) for pair in zip(batch, self.read(batch), strict=True))
        return [extent for extent, data in found if not extent.matches(data)]

    def write(self, extents: list[Extent], parts: list[bytes], origin: str) -> None:
        assert self.partial, "a model's own folder is never written"
        if not all(map(Extent.matches, extents, parts)):
            raise ColibriError(f"the bytes of {self.name} that came from {origin} fail their checksums")
        with _locked(self.folder):
            lacking = set(self.lacking(extents))  # Another client may be done, and be reading them.
            for extent, data in zip(extents, parts, strict=True):
                if extent in lacking:
                    with self._paths[extent.file].open("r+b") as file:
                        file.seek(extent.offset)
                        file.write(data)

    def finish(self, layers: range) -> None:
        """Call this once all their extents are written."""
        for path in self._paths.values():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # it will be read directly
        with _locked(self.folder):
            partial = self.partial
            assert partial
            _write_metadata(self.folder, msgspec.structs.replace(partial, layers=sorted({*partial.layers, *layers})))
