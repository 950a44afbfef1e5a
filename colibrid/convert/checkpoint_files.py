"""Reading single tensors of a checkpoint, in a folder or on the hub, without the rest of their shards."""

from pathlib import Path
from typing import Protocol

from colibrid.common.errors import ColibriError
from colibrid.formats.manifest import FileStamp, Tensor
from colibrid.formats.safetensors import Shard, header_length, parse_header


class Files(Protocol):
    name: str
    names: list[str]

    def size_of(self, file: str) -> int: ...

    def read_range(self, file: str, offset: int, count: int) -> bytes: ...


class Folder:
    """A local folder, with the interface of a repository on the hub."""

    def __init__(self, folder: Path) -> None:
        self.name = str(folder)
        self.names = [path.name for path in folder.iterdir() if path.is_file()]

    def size_of(self, file: str) -> int:
        return Path(self.name, file).stat().st_size

    def read_range(self, file: str, offset: int, count: int) -> bytes:
        with Path(self.name, file).open("rb") as opened:
            opened.seek(offset)
            return opened.read(count)


def read_document(files: Files, name: str) -> bytes:
    if name not in files.names:
        raise ColibriError(f"{files.name} has no {name}, so it is not the original safetensors checkpoint")
    return files.read_range(name, 0, files.size_of(name)).removeprefix(b"\xef\xbb\xbf")


def read_header(files: Files, file: str) -> Shard:
    size = files.size_of(file)
    shown = Path(files.name, file)
    length = header_length(files.read_range(file, 0, 64), size, shown)
    return parse_header(files.read_range(file, 8, length), FileStamp(0, 0, size, 0), shown)


def read_tensor(files: Files, tensor: Tensor) -> bytes:
    data = files.read_range(tensor.file, tensor.offset, tensor.nbytes)
    if len(data) != tensor.nbytes:
        raise ColibriError(f"{Path(files.name, tensor.file)} is cut short. Download or copy it again")
    return data
