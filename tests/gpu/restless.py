"""A daemon that places tiny models as if they were large: `restless RULES_FILE serve ...`.

The file is JSON. `groups` is how many layers fit on the cards. With `is_moving`, experts keep leaving VRAM, and their
slots are filled with noise before others come.
"""

import asyncio
import json
import sys
from pathlib import Path

import numpy as np

from colibrid.cache import vram
from colibrid.cli.main import main

RULES = Path(sys.argv[1])
split_layers = vram.split_layers
run = vram.VramTier.run


def rule(name):
    return json.loads(RULES.read_text()).get(name)


def spoil(gpu, address, nbytes):
    noise = np.random.default_rng().integers(256, size=nbytes, dtype=np.uint8)
    gpu.upload(address, noise.ctypes.data, nbytes)
    gpu.wait()


async def keep_evicting(tier):
    random = np.random.default_rng(0)
    while True:
        await asyncio.sleep(0.03)
        for card in tier._cards if rule("is_moving") else ():
            for cache in card.placement.caches:
                is_there = cache.ram_cache.is_in_vram & (cache.slots >= 0)
                for expert in np.flatnonzero(is_there & (random.random(len(is_there)) < 0.4)).tolist():
                    address = card.address + card.locate(cache, expert)
                    card.placement._evict(cache, expert)
                    tier._thread.submit(spoil, card.gpu, address, int(cache.slot_bytes[expert]))
            tier.wake()


async def run_restlessly(tier):
    await asyncio.gather(run(tier), keep_evicting(tier))


vram.split_layers = lambda *arguments: split_layers(*arguments)[: rule("groups")]
vram.VramTier.run = run_restlessly
main(sys.argv[2:])
