"""Images as people really have them, and the sizes at which models see them."""

import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import PIL.PngImagePlugin
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_client.images.families import FORMATS
from colibri_client.images.files import MAX_IMAGE_BYTES, Image
from colibrid.common.errors import ColibriError
from colibrid.ipc.protocol import TowerConfig
from tests.support.towers import data_url, encoded, picture, png

ORIENTATION = 0x0112
QUARTERS = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [40, 40, 40]]], np.uint8).repeat(32, 0).repeat(48, 1)


def shown(data):
    return np.asarray(Image(data).decode()).astype(int)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("PNG", "RGB"), ("PNG", "P"), ("PNG", "RGBA"), ("JPEG", "RGB"), ("JPEG", "CMYK"), ("WEBP", "RGB"), ("GIF", "P")],
)
def test_every_format_and_mode_shows_the_same_colours(kind, mode):
    image = PIL.Image.fromarray(QUARTERS).convert(mode, palette=PIL.Image.Palette.ADAPTIVE)
    assert np.abs(shown(encoded(image, kind, quality=100)) - QUARTERS)[16::32, 24::48].max() <= 2


def test_grey_of_any_depth():
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    for values in (grey, grey.astype(np.uint16) * 257):
        assert np.array_equal(shown(encoded(PIL.Image.fromarray(values))), grey[..., None].repeat(3, 2))
    assert np.array_equal(shown(encoded(PIL.Image.fromarray(grey > 99)))[..., 0], 255 * (grey > 99))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_it_is_turned_as_its_exif_says(kind):
    exif = PIL.Image.Exif()
    exif[ORIENTATION] = 6  # The camera was held upright, so a viewer turns it clockwise.
    found = shown(encoded(PIL.Image.fromarray(np.rot90(QUARTERS)), kind, exif=exif, quality=100))
    assert np.abs(found - QUARTERS)[16::32, 24::48].max() <= 2


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_as_pillow_has_it(orientation):
    exif = PIL.Image.Exif()
    exif[ORIENTATION] = orientation
    data = encoded(picture(9, 14), exif=exif)
    assert np.array_equal(shown(data), PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))))


def test_sloppy_metadata_does_no_harm():
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IHHHII", 8, 2, ORIENTATION, 3, 1, 6) + resolution_as_text + bytes(4)
    assert shown(encoded(picture(9, 14), "JPEG", exif=exif)).shape == (9, 14, 3)
    long_text = PIL.PngImagePlugin.PngInfo()
    long_text.add_text("Comment", "x" * (3 << 20), zip=True)
    for options in ({"exif": b"junk, and more of it"}, {"pnginfo": long_text}):
        assert np.array_equal(shown(encoded(picture(9, 14), **options)), picture(9, 14))


def test_what_is_transparent_is_white_whatever_colour_hides_there():
    clear, half, solid = (0, 0, 0, 0), (0, 0, 0, 128), (9, 8, 7, 255)
    image = PIL.Image.fromarray(np.array([[clear, half, solid]], np.uint8))
    for data in (encoded(image), encoded(image, "WEBP", lossless=True)):
        assert shown(data).tolist() == [[[255] * 3, [127] * 3, [9, 8, 7]]]
    assert shown(encoded(image.convert("LA")))[0, :, 0].tolist() == [255, 127, 8]
    indexed = PIL.Image.fromarray(np.array([[0, 1]], np.uint8)).convert("P")
    assert shown(encoded(indexed, transparency=0))[0, :, 0].tolist() == [255, 1]
    deep = PIL.Image.fromarray(np.array([[0, 257]], np.uint16))
    assert shown(encoded(deep, transparency=0))[0, :, 0].tolist() == [255, 1]


def test_a_program_may_give_a_path_bytes_or_pillows_image(tmp_path):
    path = tmp_path / "a pictüre.png"
    path.write_bytes(png())
    for each in (path, str(path), png(), data_url(png()), picture(101, 67), PIL.Image.open(io.BytesIO(png()))):
        assert np.array_equal(Image.of(each).decode(), picture(101, 67))
    with pytest.raises(ColibriError, match="an image is a path"):
        Image.of(7)


def claiming(width, height):
    """A small PNG whose header has this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + png()[24:29]
    return png()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png()[33:]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is not a PNG, JPEG, WebP or GIF file"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not a PNG"),
        (png()[:-200], "is damaged"),
        (claiming(8193, 8192), "over the limit of 67,108,864 pixels"),
        (claiming(10_000, 10_000), "over the limit of 67,108,864 pixels"),
        (claiming(1 << 30, 1 << 30), "over the limit of 67,108,864 pixels"),
        (png(201, 1), "over 200 times as long"),
    ],
    ids=["empty", "PostScript", "cut short", "just too large", "too large", "huge", "thin"],
)
def test_what_cannot_be_used_is_refused_by_name(data, cause):
    with pytest.raises(ColibriError, match=f"mine.png.* {cause}"):
        Image(data, "mine.png").decode()


def test_a_file_without_end_is_refused_at_the_limit():
    with pytest.raises(ColibriError, match=f"/dev/zero is over the limit of {MAX_IMAGE_BYTES >> 20}"):
        Image.read("/dev/zero")


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 400), st.integers(0, 255))
def test_any_damage_is_an_error_of_ours_or_an_image(kind, place, byte):
    data = bytearray(encoded(picture(40, 30), kind))
    data[place % len(data)] = byte
    try:
        decoded = Image(bytes(data)).decode()
    except ColibriError:
        return
    assert decoded.mode == "RGB"


def test_only_data_is_taken_from_a_request(tmp_path):
    url = data_url(png())
    bare = url.partition(",")[2]
    for text in (url, bare, f"{bare[:76]}\r\n{bare[76:]}"):
        assert Image.from_base64(text).data == png()
    for text in ("http://127.0.0.1:1/a.png", f"file://{tmp_path}/a.png", "./a.png", f"http://a/,{bare}", "data:,é"):
        with pytest.raises(ColibriError, match="must be sent as base64 data"):
            Image.from_base64(text)


@given(st.sampled_from([*FORMATS]), st.integers(1, 8192), st.floats(1 / 200, 200), st.none() | st.integers(200, 16384))
def test_an_image_keeps_its_shape_within_its_number_of_tokens(kind, height, ratio, most):
    config = TowerConfig(kind, 1, 1, 1, 1, 1, 2.0, patch=16, merge=3 if kind == "gemma4" else 2)
    width = max(1, int(height * ratio))
    rows, columns = FORMATS[kind].grid(config, height, width, most)
    assert 1 <= rows * columns <= (most or (280 if kind == "gemma4" else 4096))
    assert (rows - 1) / (columns + 1) <= height / width <= (rows + 1) / max(1e-9, columns - 1)
