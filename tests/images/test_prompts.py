"""Where a message's images stand in its prompt."""

import pytest

from colibri_client.chat.messages import Call, Message, message_of
from colibri_client.chat.template import ChatTemplate, Rendering
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.images.families import FORMATS
from colibri_client.images.files import Image
from colibri_client.images.prompts import Preprocessor
from colibrid.ipc.protocol import TowerConfig
from tests.client.test_prompts import documents
from tests.support.api import TAGS
from tests.support.towers import png

END = "<tool_response|>"
TEMPLATE = "{# <tool_call> #}{% for m in messages %}[{{ m.content }}]{{ END if m.role == 'tool' }}{% endfor %}"


def rendered(kind, end, *results):
    """With a * for each image."""
    files = documents(TEMPLATE.replace("END", repr(end)), [*TAGS, *FORMATS[kind].controls, END])
    config = TowerConfig(kind, 1, 1, 1, 1, 1, 2.0, patch=16, merge=2)
    tokenizer = Tokenizer(files)
    calls = [Call("look", {}) for _ in results]
    messages = [message_of("user", [Image(png()), "U"]), Message("assistant", "A", calls=calls)]
    messages += [message_of("tool", parts, call_id=call.id) for call, parts in zip(calls, results, strict=True)]
    template = ChatTemplate(files, tokenizer, lambda: Preprocessor(config, "", 12))
    prompt = template.encode_messages(messages, Rendering())
    return tokenizer.decode(prompt).replace(prompt.images[0].text, "*")


@pytest.mark.parametrize(
    ("kind", "end", "expected"),
    [
        ("qwen3_5", END, f"[*U][A][*a*]{END}[b*]{END}"),
        ("gemma4", END, f"[*U][A][a]{END}**[b]{END}*"),
        ("gemma4", "", "[*U][A][*a*][b*]"),
    ],
)
def test_gemma_has_a_results_images_after_it(kind, end, expected):
    assert rendered(kind, end, [Image(png()), "a", Image(png())], ["b", Image(png())]) == expected


def test_the_note_for_a_bad_image_stays_in_its_result():
    text = rendered("gemma4", END, [Image(png()[:90]), Image(png())])
    assert text.startswith("[*U][A][[An image was left out: ")
    assert text.endswith(f".]]{END}*")
