"""The checksums of all that changes an answer beside the weights: documents, headers and metadata, by file name."""

from pathlib import Path
from typing import NamedTuple

from colibrid.common.hashing import checksum
from colibrid.formats import converted, downloads
from colibrid.formats.manifest import DOCUMENTS, Manifest
from colibrid.ipc.protocol import Fault

MISSING = "missing"
_UNKNOWN = "unknown"  # stands for the expected checksum of a file that is only known to be wrong


class PullRecord(NamedTuple):
    """What `pull` recorded in a model's folder."""

    origin: str  # tells one pull from another that was made to the same path. Empty if that is not known
    files: dict[str, str]
    table: Path | None = None  # of a downloaded GGUF's blocks


def checksums_of(manifest: Manifest, documents: dict[str, str]) -> dict[str, str]:
    """A document counts as its text, so a byte-order mark or other line ends are no change."""
    values = {name: header.value for name, header in manifest.headers.items() if name != manifest.indexer}
    if not manifest.first_file:  # a GGUF's documents are made from its header
        values |= {name: checksum(text.encode()) for name, text in documents.items()}
    return {name: f"{value:016x}" for name, value in values.items()}


def _converted(manifest: Manifest, config: str, found: dict[str, str]) -> PullRecord:
    metadata = converted.read_metadata(manifest.path)
    if metadata.checksum or metadata.file_checksums:
        if metadata.checksum != converted.metadata_checksum(metadata):
            return PullRecord("", {converted.METADATA_FILE: _UNKNOWN})
        return PullRecord(
            metadata.checksum, metadata.file_checksums | {converted.METADATA_FILE: found[converted.METADATA_FILE]}
        )
    # Older metadata names the documents, and has only its digest to check them with.
    files = {name: _UNKNOWN for name in metadata.documents if name not in found}
    if metadata.digest == converted.digest_of(manifest, metadata, config):
        return PullRecord("", files | {name: found[name] for name in ("config.json", converted.CHECKSUMS_FILE)})
    return PullRecord("", files | {"config.json": _UNKNOWN})


def _downloaded(manifest: Manifest) -> PullRecord:
    folder = Path(manifest.folder)
    if (folder / downloads.METADATA_FILE).exists():
        metadata = downloads.read_metadata(folder)
        if manifest.first_file in metadata.header_checksums:
            return PullRecord(
                f"{metadata.source} {metadata.revision}", metadata.header_checksums, folder / downloads.CHECKSUMS_FILE
            )
    return PullRecord("", {})


def read_pulled(manifest: Manifest, documents: dict[str, str], found: dict[str, str]) -> PullRecord:
    if manifest.first_file:
        return _downloaded(manifest)
    return _converted(manifest, documents["config.json"], found) if manifest.checksums else PullRecord("", {})


def find_changes(folder: Path, found: dict[str, str], recorded: dict[str, str], pulled: PullRecord) -> list[Fault]:
    """A file is intact if it is as it was recorded or as it was pulled. A new file has nothing to differ from."""
    faults = []
    for name in sorted(recorded.keys() | pulled.files.keys()):
        if found.get(name, MISSING) in (recorded.get(name), pulled.files.get(name)):
            continue
        path = folder / name
        if name not in found:
            detail = (
                f"{path} is damaged, or another file has taken its place" if path.exists() else f"{path} is missing"
            )
        elif name == "config.json" and pulled.files.get(name) == _UNKNOWN:
            detail = (
                f"{path}, a shard's header or {converted.CHECKSUMS_FILE} is damaged or different: "
                f"the digest in {converted.METADATA_FILE} fails"
            )
        else:
            is_whole = name in (*DOCUMENTS, converted.METADATA_FILE, converted.CHECKSUMS_FILE)
            what = "its checksum" if is_whole else "the checksum of its header"
            detail = f"{path} is damaged or different: {what} fails"
        faults.append(Fault(str(path), detail))
    return faults
