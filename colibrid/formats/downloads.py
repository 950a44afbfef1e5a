"""The metadata of a folder of files that `pull` downloaded as they are."""

from pathlib import Path

import msgspec

from colibrid.common.documents import Versioned, read_versioned
from colibrid.formats.manifest import require_plain_names

METADATA_FILE = "colibrid-download.json"
CHECKSUMS_FILE = "colibrid-download.blocks"
FORMAT_VERSION = 1


class DownloadMetadata(Versioned):
    source: str
    revision: str
    files: dict[str, int]  # their sizes. The model's first file comes first
    # colibrid 0.1 wrote neither these nor CHECKSUMS_FILE.
    header_checksums: dict[str, str] = msgspec.field(default_factory=dict)


def read_metadata(folder: Path) -> DownloadMetadata:
    metadata = read_versioned(folder / METADATA_FILE, DownloadMetadata, FORMAT_VERSION)
    require_plain_names(list(metadata.files), folder / METADATA_FILE)
    return metadata
