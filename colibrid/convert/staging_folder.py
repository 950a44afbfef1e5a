"""The staging folder in which a pull works, and its record of progress.

It lies inside the target, so that it is on the same drive even if the target is a mount point. Each step leaves it so
that the next try can resume from there, however this one ends.
"""

import shutil
from contextlib import suppress
from pathlib import Path

from colibrid.common.documents import Versioned, read_versioned
from colibrid.convert.storage import write_metadata
from colibrid.formats.converted import METADATA_FILE, ConvertedMetadata, read_metadata
from colibrid.formats.manifest import UNFINISHED_FOLDER

FORMAT_VERSION = 1


class ConversionProgress(Versioned):
    source: str
    revision: str
    quant: str
    compress: bool
    plan: str  # a digest of the layout and the arithmetic: a colibrid that differs in either must start again
    done: list[str]  # the source's shards that are converted
    imatrix: str = ""  # a digest of the importance matrix, if there is one


class StagingFolder:
    def __init__(self, target: Path) -> None:
        self.target = target
        self.folder = target / UNFINISHED_FOLDER
        self.downloads, self.converted = self.folder / "downloads", self.folder / "converted"
        self._record = self.folder / "progress.json"

    def progress(self) -> ConversionProgress | None:
        return read_versioned(self._record, ConversionProgress, FORMAT_VERSION) if self._record.exists() else None

    def has_work(self) -> bool:
        """Whether it holds anything that a second try could reuse."""
        progress = self.progress()
        return bool(progress and (progress.done or any(self.downloads.glob("*.safetensors"))))

    def save_progress(self, progress: ConversionProgress) -> None:
        write_metadata(self._record, progress)

    def start(self, progress: ConversionProgress) -> None:
        self.remove()
        self.converted.mkdir(parents=True)
        self.save_progress(progress)

    def keep_downloads(self, files: set[str]) -> None:
        """Delete all downloads but these, including the hidden folder that a killed download leaves behind."""
        if not self.downloads.exists():
            return
        for path in list(self.downloads.iterdir()):
            if path.name in files:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def used_bytes(self) -> int:
        return sum(path.lstat().st_blocks * 512 for path in self.folder.rglob("*") if not path.is_dir())

    def finished_metadata(self) -> ConvertedMetadata | None:
        return read_metadata(self.converted) if (self.converted / METADATA_FILE).exists() else None

    def move_into_target(self, metadata: ConvertedMetadata) -> None:
        """The metadata goes last. An earlier try may have moved some of the files."""
        for name in metadata.files:
            if (self.converted / name).exists():
                (self.target / name).parent.mkdir(exist_ok=True)
                (self.converted / name).rename(self.target / name)
        self.remove()

    def remove(self) -> None:
        self._record.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder)
