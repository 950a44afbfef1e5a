"""What it costs to check every read: the CPU time of reading all of Granite's experts, with checks and without."""

import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.setting import Setting, spread
from colibrid.formats.blocks import Blocks
from colibrid.formats.checksums import BlockChecksums, ChecksumTable, write_table
from colibrid.formats.folders import read_manifest
from colibrid.formats.mirrors import own_contents
from colibrid.storage.copies import Copy
from colibrid.storage.files import aligned_memory, read_exactly

ROUNDS = 7
CACHE_BYTES = 256 << 20  # the experts land in turn all over this much, as they do in a cache


def _cpu_seconds_per_gb(blocks: Blocks, memory: memoryview, is_checked: bool) -> float:
    copy = Copy(own_contents(blocks), blocks)
    slot_bytes = blocks.layouts[0].end
    experts = [copy.blocks_of(expert) for expert in range(blocks.dense)]
    started = time.process_time()
    for number, cuts in enumerate(experts):
        slot = memory[number % (len(memory) // slot_bytes) * slot_bytes :][:slot_bytes]
        if is_checked:
            copy.read(cuts, slot)
        else:
            path = copy.contents.folder / cuts[0].file
            stamp = copy.contents.stamps[cuts[0].file]
            read_exactly(path, stamp, cuts[0].offset, slot_bytes, slot, direct=True)
    return (time.process_time() - started) / (len(experts) * slot_bytes / 1e9)


def _with_empty_table(blocks: Blocks, path: Path) -> Blocks:
    """As files served in place are before their first read."""
    write_table(path, ChecksumTable(blocks.keys(), np.zeros(blocks.own_count, "<u8")))
    return Blocks(blocks.manifest, BlockChecksums(bytes(blocks.checksum_bytes), path))


def run(setting: Setting) -> bool:
    blocks = Blocks(read_manifest(setting.granite))
    memory = aligned_memory(CACHE_BYTES)
    _cpu_seconds_per_gb(blocks, memory, is_checked=False)  # so that the memory has its pages
    costs = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=setting.home) as folder:
        for round_ in range(setting.rounds or ROUNDS):
            cases = {
                "unchecked": (blocks, False),
                "checked": (blocks, True),
                "checked and recorded": (_with_empty_table(blocks, Path(folder, "table")), True),
            }
            for name in list(cases)[:: -1 if round_ % 2 else 1]:
                subject, is_checked = cases[name]
                costs[name].append(_cpu_seconds_per_gb(subject, memory, is_checked))
    for name, seconds in costs.items():
        ratios = np.divide(seconds, costs["unchecked"])
        print(f"{name}: {spread(np.multiply(seconds, 1000))} CPU ms for each GB, {spread(ratios)} times unchecked")
    return True  # it has no target
