"""Turn tensors into the fewest page-aligned reads, and say where each tensor then lies in memory."""

from typing import NamedTuple

from colibrid.common.sizes import round_up
from colibrid.formats.manifest import Tensor
from colibrid.ipc.protocol import PAGE_BYTES, Placed


class Run(NamedTuple):
    """A contiguous range of a file, and where it goes in memory."""

    file: str
    offset: int  # in the file, on a page boundary
    nbytes: int  # up to the end of its last tensor
    target: int  # in memory, on a page boundary


class MemoryLayout(NamedTuple):
    runs: list[Run]
    placed: dict[str, Placed]
    end: int


def is_added(file: str) -> bool:
    """Whether a file lies outside the model's folder, as an added indexer does."""
    return file.startswith("/")


def lay_out(tensors: dict[str, Tensor]) -> MemoryLayout:
    runs: list[Run] = []
    placed = {}
    end = 0
    # An added indexer comes last, so that the model's own blocks keep their numbers.
    in_order = sorted(tensors.items(), key=lambda item: (is_added(item[1].file), item[1].file, item[1].offset))
    for name, tensor in in_order:
        first_page = tensor.offset - tensor.offset % PAGE_BYTES
        last = runs[-1] if runs else None
        if last and last.file == tensor.file and first_page <= round_up(last.offset + last.nbytes, PAGE_BYTES):
            run = runs.pop()
        else:
            run = Run(tensor.file, first_page, 0, end)
        runs.append(run._replace(nbytes=max(run.nbytes, tensor.offset + tensor.nbytes - run.offset)))
        placed[name] = Placed(tensor.encoding, tensor.shape, run.target + tensor.offset - run.offset, tensor.nbytes)
        end = run.target + round_up(runs[-1].nbytes, PAGE_BYTES)
    return MemoryLayout(runs, placed, end)


def split(runs: list[Run], nbytes: int) -> list[Run]:
    """The same reads in parts of at most `nbytes`, which must be whole pages."""
    return [
        Run(run.file, run.offset + done, min(nbytes, run.nbytes - done), run.target + done)
        for run in runs
        for done in range(0, run.nbytes, nbytes)
    ]
