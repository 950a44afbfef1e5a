"""An image as one model sees it, and a prompt that has some."""

import hashlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from colibri_client.images.families import FORMATS, Grid, ImageFormat
from colibri_client.images.files import Image
from colibrid.ipc.protocol import TowerConfig

if TYPE_CHECKING:
    import PIL.Image

Pixels = NDArray[np.uint8]  # [row, column, channel]


class Preprocessor(NamedTuple):
    config: TowerConfig
    identity: str  # of the tower
    max_tokens: int | None

    @property
    def format(self) -> ImageFormat:
        return FORMATS[self.config.kind]

    def resize(self, image: "PIL.Image.Image", grid: Grid) -> Pixels:
        from PIL.Image import Resampling

        height, width = (count * self.config.patch * self.config.merge for count in grid)
        return np.asarray(image.resize((width, height), Resampling.BICUBIC))


class PreparedImage(NamedTuple):
    """It keeps no pixels, since many prompts may be waiting, and most images are in the prefix cache already."""

    image: Image
    preprocessor: Preprocessor
    grid: Grid
    digest: bytes  # of all that its embeddings depend on

    @classmethod
    def of(cls, image: Image, preprocessor: Preprocessor) -> Self:
        decoded = image.decode()
        grid = preprocessor.format.grid(preprocessor.config, decoded.height, decoded.width, preprocessor.max_tokens)
        digest = hashlib.sha256(f"{preprocessor.identity} {grid}".encode())
        digest.update(preprocessor.resize(decoded, grid).data)
        return cls(image, preprocessor, grid, digest.digest())

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def text(self) -> str:
        """Its part of a rendered prompt."""
        opening, placeholder, closing = self.preprocessor.format.controls
        return opening + placeholder * self.tokens + closing

    def pixels(self) -> Pixels:
        return self.preprocessor.resize(self.image.decode(), self.grid)


class Prompt(list[int]):
    """Token ids, and the images that their runs of placeholders stand for, in order."""

    def __init__(self, tokens: Iterable[int], images: Iterable[PreparedImage] = ()) -> None:
        super().__init__(tokens)
        self.images = list(images)
