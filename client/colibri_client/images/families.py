"""The size at which each family sees an image, and the control tokens that stand for one."""

import math
from collections.abc import Callable
from typing import NamedTuple

from colibrid.ipc.protocol import DEFAULT_MAX_IMAGE_TOKENS, TowerConfig, TowerKind

_GEMMA_MAX_TOKENS = 1120  # the most that it was trained on

Grid = tuple[int, int]  # of tokens: rows, and columns


def _qwen_grid(config: TowerConfig, height: int, width: int, max_tokens: int | None) -> Grid:
    """As near to its own size as the limits allow."""
    side = config.patch * config.merge
    most = min(config.max_pixels, (max_tokens or DEFAULT_MAX_IMAGE_TOKENS) * side**2)
    least = min(config.min_pixels, most)
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 < least:
        growth = math.sqrt(least / (height * width))
        rows, columns = math.ceil(height * growth / side), math.ceil(width * growth / side)
    if rows * columns * side**2 > most:
        shrinkage = math.sqrt(height * width / most)
        rows, columns = math.floor(height / shrinkage / side), math.floor(width / shrinkage / side)
    return max(1, rows), max(1, columns)


def _gemma_grid(config: TowerConfig, height: int, width: int, max_tokens: int | None) -> Grid:
    """As large as its number of tokens allows."""
    side = config.patch * config.merge
    tokens = min(max_tokens or config.tokens, _GEMMA_MAX_TOKENS)
    growth = math.sqrt(tokens * side**2 / (height * width))
    rows, columns = math.floor(growth * height / side), math.floor(growth * width / side)
    if not rows or not columns:
        length = min(max(height, width) // min(height, width), tokens)
        return (1, length) if width > height else (length, 1)
    return rows, columns


class ImageFormat(NamedTuple):
    grid: Callable[[TowerConfig, int, int, int | None], Grid]
    opening: str
    placeholder: str  # one for each of its embeddings
    closing: str
    result_end: str | None = None  # A tool's images go after this, and not where they stood in its result.

    @property
    def controls(self) -> tuple[str, str, str]:
        return self.opening, self.placeholder, self.closing


FORMATS: dict[TowerKind, ImageFormat] = {
    "qwen3_5": ImageFormat(_qwen_grid, "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    "gemma4": ImageFormat(_gemma_grid, "<|image>", "<|image|>", "<image|>", "<tool_response|>"),
}
