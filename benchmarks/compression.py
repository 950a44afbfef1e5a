"""What zstd saves on Granite's real weights, and what it does to decoding on slow and on fast drives."""

import shutil
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.setting import Setting, colibrid, spread
from benchmarks.throttled import decode
from colibrid.cli.copies import open_model
from colibrid.formats.mirrors import mirror_contents
from colibrid.ipc.connection import connect
from colibrid.storage.copies import Copy

DRIVES = {"a drive of 100 MB/s": 100e6, "a drive of 300 MB/s": 300e6, "this drive": 1e18}
ROUNDS = 3


def _sizes(setting: Setting) -> None:
    mirror = setting.home / "frames"
    colibrid("pull", setting.checkpoint, "--name=int8", "--quant=int8")
    colibrid("add", setting.checkpoint, "--name=bf16")
    for name in ("granite", "int8", "bf16"):
        colibrid("mirror", name, mirror, "--compress")
        colibrid("mirror", name, mirror, "--forget")
        with connect() as connection:
            _, blocks = open_model(connection, name)
        copy = Copy(mirror_contents(mirror, blocks), blocks)
        cuts = [block for expert in range(blocks.dense) for block in copy.blocks_of(expert)]
        for block in cuts[:2000]:
            copy.read_alone(block)
        share = sum(block.stored_bytes for block in cuts) / sum(block.nbytes for block in cuts)
        print(f"{blocks.manifest.quant}: stored at {share:.3f}, a core decodes {copy.decoding.rate / 1e9:.1f} GB/s")
        shutil.rmtree(mirror)
    for name in ("int8", "bf16"):
        colibrid("rm", name)


def run(setting: Setting) -> bool:
    _sizes(setting)
    colibrid("pull", setting.checkpoint, "--name=packed", "--quant=int4", "--compress")
    colibrid("stop")
    folders: dict[str, Path] = {"granite": setting.granite, "packed": setting.home / "models/packed"}
    for drive, rate in DRIVES.items():
        speeds = defaultdict(list)
        for round_ in range(setting.rounds or ROUNDS):
            for name in list(folders)[:: -1 if round_ % 2 else 1]:
                speeds[name].append(decode(setting, name, {folders[name]: {"rate": rate}}).tokens_per_second)
        ratios = np.divide(speeds["packed"], speeds["granite"])
        print(f"int4 on {drive}: {median(speeds['granite']):.1f} tokens/s raw; compressed is {spread(ratios)} of that")
    colibrid("rm", "packed")
    return True  # it has no target
