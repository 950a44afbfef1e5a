"""An image's file, within limits, and its pixels as a viewer would show them."""

import base64
import io
import math
import os
import secrets
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from colibrid.common.errors import ColibriError
from colibrid.common.sizes import MIB, format_size

if TYPE_CHECKING:
    import PIL.Image
    import PIL.ImageFile

MAX_IMAGE_BYTES = 32 * MIB
MAX_PIXELS = 8192 * 8192
MAX_ASPECT_RATIO = 200
_MAX_METADATA_BYTES = 16 * MIB  # Editors write more into a PNG than the 1 MiB that Pillow allows.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Of Pillow's others, some run programs.


def _upright(image: "PIL.Image.Image") -> "PIL.Image.Image":
    """Pillow's own `exif_transpose` also writes the EXIF anew, which fails on many cameras' odd tags."""
    from PIL.ExifTags import Base
    from PIL.Image import Transpose

    turns = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_270,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_90,
    }
    image.load()
    try:
        turn = turns.get(image.getexif().get(Base.Orientation, 1))
    except Exception:  # A viewer shows an image whose EXIF is junk.
        turn = None
    return image if turn is None else image.transpose(turn)


def _as_shown(image: "PIL.Image.Image") -> "PIL.Image.Image":
    """Upright, in RGB, and on white where it is transparent. Of an animation, the first frame."""
    import PIL.Image

    image = _upright(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip and not scale
        values = np.asarray(image)
        values = np.where(values == image.info.get("transparency", -1), 255, values >> 8)
        image = PIL.Image.fromarray(values.astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class Image:
    """`origin` names it in errors. In a message's text, `marker` stands for it: nobody can guess that, or type it."""

    MARKER = "image[0-9a-f]{32}"

    def __init__(self, data: bytes, origin: str = "an image") -> None:
        if len(data) > MAX_IMAGE_BYTES:
            raise ColibriError(f"{origin} is over the limit of {format_size(MAX_IMAGE_BYTES)}")
        self.data = data
        self.origin = origin
        self.marker = f"image{secrets.token_hex(16)}"

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with Path(path).open("rb") as file:
                return cls(file.read(MAX_IMAGE_BYTES + 1), os.fspath(path))
        except OSError as error:
            raise ColibriError(f"can't read {os.fspath(path)}: {error.strerror}") from error

    @classmethod
    def of(cls, given: object) -> Self:
        """From what a program on this machine gives: a path, a file's bytes, a data URL or one of Pillow's images."""
        import PIL.Image

        if isinstance(given, bytes):
            return cls(given)
        if isinstance(given, str) and given.startswith("data:"):
            return cls.from_base64(given)
        if isinstance(given, str | os.PathLike):
            return cls.read(given)
        if not isinstance(given, PIL.Image.Image):
            raise ColibriError(f"an image is a path, a file's bytes, a data URL or a PIL image, and not {given!r:.100}")
        file = io.BytesIO()
        _as_shown(given).save(file, "PNG")
        return cls(file.getvalue())

    @classmethod
    def from_base64(cls, text: str) -> Self:
        """Bare, or as a data URL. Any other URL or path is refused, since a server must not fetch for its callers."""
        kind, comma, encoded = text.rpartition(",")
        try:
            if comma and not (kind.startswith("data:") and kind.endswith(";base64")):
                raise ValueError
            return cls(base64.b64decode("".join(encoded.split()), validate=True))
        except ValueError:
            raise ColibriError(
                f"an image must be sent as base64 data, and {text!r:.60} is not. No URL is fetched, and no path opened"
            ) from None

    @property
    def pixel_count(self) -> int:
        """From its header alone. It is 0 for a file that won't be decoded."""
        with suppress(Exception):
            return math.prod(self._open().size)
        return 0

    def data_url(self) -> str:
        return f"data:{self._open().get_format_mimetype()};base64,{base64.b64encode(self.data).decode()}"

    def _open(self) -> "PIL.ImageFile.ImageFile":
        """This reads only its header."""
        import PIL.Image
        import PIL.PngImagePlugin

        PIL.PngImagePlugin.MAX_TEXT_CHUNK = _MAX_METADATA_BYTES
        # Pillow's warnings are about sizes that we refuse, and about metadata that it then ignores.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        too_large = ColibriError(f"{self.origin} is over the limit of {MAX_PIXELS:,} pixels")
        try:
            opened = PIL.Image.open(io.BytesIO(self.data), formats=_FORMATS)
        except PIL.Image.DecompressionBombError:
            raise too_large from None
        except PIL.UnidentifiedImageError:
            raise ColibriError(f"{self.origin} is not a PNG, JPEG, WebP or GIF file") from None
        if opened.width * opened.height > MAX_PIXELS:
            raise too_large
        if max(opened.size) > MAX_ASPECT_RATIO * min(opened.size):
            raise ColibriError(f"one side of {self.origin} is over {MAX_ASPECT_RATIO} times as long as the other")
        return opened

    def decode(self) -> "PIL.Image.Image":
        try:
            return _as_shown(self._open())
        except ColibriError:
            raise
        except Exception as error:  # its decoders raise all kinds
            raise ColibriError(f"{self.origin} is damaged: {error}") from error
