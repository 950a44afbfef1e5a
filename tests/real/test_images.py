"""Pixels and logits against transformers, on tiny models that see."""

import numpy as np
import pytest

from colibri_client.images.files import Image
from colibri_client.images.prompts import PreparedImage
from colibri_client.layers.vision import patches_of
from tests.images.helpers import prompt_logits
from tests.kv.helpers import opened
from tests.real.reference import image_processor, reference_image_logits
from tests.support import towers

SIZES = [*towers.SIZES, (1, 1), (640, 480), (1023, 1025), (1999, 11), (12, 2301), (48, 80), (2047, 2000)]


@pytest.mark.parametrize("name", towers.MODELS)
def test_logits(sandbox, tmp_path, name):
    folder = towers.write_model(tmp_path / "m", name)
    expected = reference_image_logits(folder)
    with opened(folder) as runner:
        difference = np.abs(prompt_logits(runner, towers.messages()) - expected).max()
    print(f"{name}: {difference:.1e}")
    assert difference < 1e-4
    assert np.abs(np.load(towers.RECORDED)[name] - expected[towers.RECORDED_POSITIONS]).max() < 2e-5


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_pixel_values_with_the_released_sizes(sandbox, tmp_path, name):
    folder = towers.write_model(tmp_path / "m", name, tower_sizes={"patch_size": 16})
    with opened(folder) as runner:
        preprocessor = runner.vision.preprocessor()
    for size in SIZES:
        prepared = PreparedImage.of(Image(towers.png(*size)), preprocessor)
        ours = patches_of(prepared.pixels(), preprocessor.config)
        theirs = image_processor(folder)(
            [towers.picture(*size)], return_tensors="np", input_data_format="channels_last"
        )
        rows, columns = prepared.grid
        if name == "gemma4":  # Its model takes them from 0 to 1, and pads them.
            assert theirs["image_position_ids"][0].max(axis=0).tolist() == [3 * columns - 1, 3 * rows - 1]
            expected = 2 * (theirs["pixel_values"][0, : len(ours)] - 0.5)
        else:  # A token's four patches lie together, each with two frames.
            assert theirs["image_grid_thw"].tolist() == [[1, 2 * rows, 2 * columns]]
            expected = theirs["pixel_values"].reshape(rows, columns, 2, 2, 3, 2, -1).swapaxes(1, 2)[..., 0, :]
        assert np.array_equal(ours.ravel(), expected.ravel()), size
