"""One short file for each kind of vision tower. Like a family, each composes the blocks in `layers`."""

from collections.abc import Callable

from colibri_client.layers.parts import Parts
from colibri_client.layers.vision import Tower
from colibri_client.towers.gemma4 import GemmaTower
from colibri_client.towers.qwen3_5 import QwenTower
from colibrid.ipc.protocol import TowerConfig, TowerKind

TOWERS: dict[TowerKind, Callable[[TowerConfig, Parts], Tower]] = {"qwen3_5": QwenTower, "gemma4": GemmaTower}
