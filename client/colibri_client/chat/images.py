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
    if absent := [name for name in preprocessor.format[1:] if name not in tokenizer.control_tokens]:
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


def place_images(
    text: str, messages: list[Message], find: FindPreprocessor, tokenizer: Tokenizer, context: Context | None
) -> tuple[str, list[PreparedImage]]:
    """The text with control tokens for each marker, and the images that those stand for."""
    by_marker = {image.marker: (image, message.role) for message in messages for image in message.images}
    if not by_marker:
        return text, []
    preprocessor = _checked(find, tokenizer)
    if isinstance(preprocessor, Preprocessor):
        _require_within_limits([image for image, _ in by_marker.values()])
    images: list[PreparedImage] = []

    def replace(match: re.Match[str]) -> str:
        if match[0] not in by_marker:
            return match[0]
        image, role = by_marker[match[0]]
        prepared = _prepare(image, preprocessor, tokenizer, is_result=role == "tool")
        if isinstance(prepared, str):
            return prepared
        images.append(prepared)
        if context:  # before any more are decoded
            context.require_fit(sum(each.tokens for each in images), is_exact=False)
        return prepared.text

    return re.sub(Image.MARKER, replace, text), images
