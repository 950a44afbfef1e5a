"""A copy of a model that has only some of its layers, for one machine of a cluster. docs/formats.md describes it.

Its files have the names, sizes and headers of the original's, and holes where the other layers would be.
"""

from pathlib import Path

import xxhash
from msgspec.structs import replace

from colibrid.common.documents import Versioned, read_versioned
from colibrid.common.errors import ColibriError
from colibrid.formats.manifest import ANY_TIME, Manifest, require_own_files

METADATA_FILE = "colibrid-layers.json"
INDEXER_FOLDER = "indexer"
FORMAT_VERSION = 1
SOURCE = "the cluster"  # what it counts as pulled from


class PartialMetadata(Versioned):
    weights: str  # the fingerprint of the model
    files: list[str]
    indexer: str  # the name of an added one, in `INDEXER_FOLDER`
    hub: tuple[str, str] | None  # a repository and a commit that have these very files
    layers: list[int]  # those that are whole and on the drive

    @property
    def all_files(self) -> list[str]:
        return [*self.files, *([f"{INDEXER_FOLDER}/{self.indexer}"] if self.indexer else []), METADATA_FILE]


def read_metadata(folder: Path) -> PartialMetadata | None:
    """None for any other folder."""
    path = folder / METADATA_FILE
    if not path.exists():
        return None
    metadata = read_versioned(path, PartialMetadata, FORMAT_VERSION)
    require_own_files([*metadata.files, *filter(None, [metadata.indexer])], path)
    return metadata


def as_it_grows(manifest: Manifest) -> Manifest:
    """A partial copy gains layers while others are in use, and stays the same model. Checksums guard its bytes."""
    metadata = read_metadata(Path(manifest.folder))
    if not metadata:
        return manifest
    stamps = {name: replace(stamp, modified_ns=ANY_TIME) for name, stamp in manifest.stamps.items()}
    lasting = xxhash.xxh3_128_hexdigest(f"{metadata.weights} {manifest.path}".encode())
    return replace(manifest, stamps=stamps, identity=manifest.identity if manifest.checksums else lasting)


def require_layers(folder: Path, layers: range | None = None) -> None:
    """Refuse a partial copy that lacks any of these layers. None stands for a use of the whole model."""
    metadata = read_metadata(folder)
    if metadata and (layers is None or not set(layers) <= set(metadata.layers)):
        raise ColibriError(
            f"{folder} has only the layers that a cluster gave this machine. Use it with --cluster. "
            f"For the whole model, `colibrid rm {folder.name}` and pull it"
        )
