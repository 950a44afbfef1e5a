"""llama.cpp's importance matrices: how large each matrix's inputs were, column by column, on some text.

Newer files are GGUF, and older ones a plain list. Either is mapped and not read, since it may be a gigabyte.
"""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibrid.common.errors import ColibriError
from colibrid.formats.gguf.header import MAGIC, MAX_ENTRIES, read_header
from colibrid.formats.safetensors import require_not_a_pointer

MAX_NAME_BYTES = 1024
_SUMS, _COUNTS = ".in_sum2", ".counts"


class Entry(NamedTuple):
    """For a stack of experts, each has its own sums and its own count, one after another."""

    sums: NDArray[np.float32]  # of the inputs' squares, or in an older file something in proportion to those
    counts: NDArray[np.float32] | None  # of the tokens that were summed, which an older file doesn't state


def _from_gguf(path: Path, data: NDArray[np.uint8]) -> dict[str, Entry]:
    tensors = read_header(path).tensors()
    floats = {name: data[x.offset :][: x.nbytes].view(np.float32) for name, x in tensors.items() if x.encoding == "f32"}
    names = [name.removesuffix(_SUMS) for name in floats if name.endswith(_SUMS)]
    return {name: Entry(floats[name + _SUMS], floats.get(name + _COUNTS)) for name in names}


def _from_list(data: NDArray[np.uint8]) -> dict[str, Entry]:
    """A count, and then for each entry: its name's length, its name, a number of calls, a length, and the floats."""
    entries = {}
    [count] = struct.unpack_from("<i", data.data)
    position = 4
    for _ in range(count if count <= MAX_ENTRIES else 0):
        [length] = struct.unpack_from("<I", data.data, position)
        if length > MAX_NAME_BYTES:
            return {}
        name, _, values = struct.unpack_from(f"<{length}sII", data.data, position + 4)
        start = position + 12 + length
        position = start + 4 * values
        if position > len(data):
            return {}
        entries[name.decode(errors="replace")] = Entry(data[start:position].view(np.float32), None)
    return entries


def read_imatrix(path: Path) -> dict[str, Entry]:
    """By llama.cpp's names for the matrices."""
    data = np.memmap(path, np.uint8, "r") if path.stat().st_size else np.zeros(0, np.uint8)
    start = data[:64].tobytes()
    require_not_a_pointer(start, len(data), path)
    try:
        entries = _from_gguf(path, data) if start.startswith(MAGIC) else _from_list(data)
    except struct.error:
        entries = {}
    if not entries:
        raise ColibriError(
            f"{path} is not an importance matrix, or is cut short. Give a file that llama-imatrix wrote: its name is "
            "usually imatrix.gguf or imatrix.dat, or ends in .imatrix"
        )
    return entries
