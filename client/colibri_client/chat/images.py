"""Putting messages' images into a rendered prompt.

An image goes through the chat template as a marker in its message's text. So it works in any template, and in a tool's
result too, where most templates would drop it.
"""

import re
from collections.abc import Callable

from colibri_client.chat.context import Context
from colibri_client.chat.messages import Message
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.images.files import Image
from colibri_client.images.prompts import PreparedImage, Preprocessor
from colibrid.common.errors import ColibriError

# In one prompt. All are decoded, to be hashed, and a small file may have very many pixels.
MAX_IMAGES, MAX_PROMPT_PIXELS = 512, 1 << 30

FindPreprocessor = Callable[[], Preprocessor]  # It raises if the model has no vision tower.


def text_only() -> Preprocessor:
    raise ColibriError("the model is text-only")


def _checked(find: FindPreprocessor, tokenizer: Tokenizer) -> Preprocessor | ColibriError:
    try:
        preprocessor = find()
    except ColibriError as error:
        return error
    if absent := [name for name in preprocessor.format.controls if name not in tokenizer.control_tokens]:
        return ColibriError(f"the model's tokenizer has no {absent[0]}")
    return preprocessor


def _require_within_limits(images: list[Image]) -> None:
    if len(images) > MAX_IMAGES:
        raise ColibriError(f"the prompt has {len(images)} images; the limit is {MAX_IMAGES}")
    if (pixels := sum(image.pixel_count for image in images)) > MAX_PROMPT_PIXELS:
        raise ColibriError(f"the prompt's images have {pixels:,} pixels in all; the limit is {MAX_PROMPT_PIXELS:,}")


def _prepare(
    image: Image, preprocessor: Preprocessor | ColibriError, tokenizer: Tokenizer, is_result: bool
) -> PreparedImage | str:
    """An agent sends a tool's result with every turn, so an error would end its run. It gets a note instead."""
    try:
        if isinstance(preprocessor, ColibriError):
            if is_result:
                return "[An image was left out: this model reads only text.]"
            raise ColibriError(f"an image can't be used: {preprocessor}")
        return PreparedImage.of(image, preprocessor)
    except ColibriError as error:
        if not is_result:
            raise
        return tokenizer.escape_controls(f"[An image was left out: {error}.]")


def _moved_after(result_end: str, markers: set[str], text: str) -> str:
    """Each of these markers goes after the next `result_end`, if there is one."""
    *results, rest = text.split(result_end)
    pieces = []
    for result in results:
        inside = [marker for marker in re.findall(Image.MARKER, result) if marker in markers]
        pieces += [_filled_in(result, dict.fromkeys(inside, "")), result_end, *inside]
    return "".join([*pieces, rest])


def _filled_in(text: str, by_marker: dict[str, str]) -> str:
    return re.sub(Image.MARKER, lambda match: by_marker.get(match[0], match[0]), text)


def place_images(
    text: str, messages: list[Message], find: FindPreprocessor, tokenizer: Tokenizer, context: Context | None
) -> tuple[str, list[PreparedImage]]:
    """The text with control tokens for each marker, and the images that those stand for."""
    given = {image.marker: image for message in messages for image in message.images}
    if not given:
        return text, []
    of_results = {image.marker for message in messages if message.role == "tool" for image in message.images}
    preprocessor = _checked(find, tokenizer)
    if isinstance(preprocessor, Preprocessor):
        _require_within_limits([*given.values()])
    images: list[PreparedImage] = []
    texts = {}
    for marker in [marker for marker in re.findall(Image.MARKER, text) if marker in given]:
        prepared = _prepare(given[marker], preprocessor, tokenizer, is_result=marker in of_results)
        if isinstance(prepared, str):
            texts[marker] = prepared
            continue
        texts[marker] = prepared.text
        images.append(prepared)
        if context:  # before any more are decoded
            context.require_fit(sum(each.tokens for each in images), is_exact=False)
    if images and (result_end := images[0].preprocessor.format.result_end):
        seen = {each.image.marker for each in images}  # A note stays in its result.
        text = _moved_after(result_end, of_results & seen, text)
    return _filled_in(text, texts), images
