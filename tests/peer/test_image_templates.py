"""We give a template an image as a marker in the text. The makers' templates, given parts, write the same prompt."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from colibri_client.chat.messages import Call, Message, message_of
from colibri_client.chat.template import ChatTemplate, Rendering
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.images.families import FORMATS
from colibri_client.images.files import Image
from colibri_client.images.prompts import Preprocessor
from colibrid.ipc.protocol import TowerConfig
from tests.client.test_prompts import documents
from tests.peer.test_converter import source  # noqa: F401
from tests.support import towers
from tests.support.api import TAGS

pytestmark = pytest.mark.timeout(1200)
FILES = {"qwen3_5": "Qwen3.5-4B", "gemma4": "google-gemma-4-31B-it"}
IMAGE = object()
CALL = Call("screenshot", {})
CONVERSATIONS = {
    "first": [("user", [IMAGE, "What is this?"])],
    "alone": [("user", [IMAGE])],
    "between": [("system", ["S"]), ("user", ["Compare", IMAGE, IMAGE, "and", IMAGE])],
    "follow-up": [("user", [IMAGE, "A"]), ("assistant", ["B"]), ("user", ["C", IMAGE])],
    "result": [("user", ["Look."]), ("assistant", [CALL]), ("tool", ["Taken.", IMAGE])],
}


def our_message(role, parts):
    if parts == [CALL]:
        return Message(role, "", calls=[CALL])
    fields = {"call_id": CALL.id} if role == "tool" else {}
    return message_of(role, [Image.of(towers.png()) if part is IMAGE else part for part in parts], **fields)


def their_message(role, parts):
    if parts == [CALL]:
        call = {"id": CALL.id, "type": "function", "function": {"name": CALL.name, "arguments": {}}}
        return {"role": role, "content": "", "tool_calls": [call]}
    if IMAGE not in parts:
        return {"role": role, "content": parts[0]}
    content = [{"type": "image"} if part is IMAGE else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content, "tool_call_id": CALL.id}


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("name", CONVERSATIONS)
def test_images_stand_where_the_makers_put_them(source, kind, name):  # noqa: F811
    template, turns = (source / f"models/templates/{FILES[kind]}.jinja").read_text(), CONVERSATIONS[name]
    opening, placeholder, closing = FORMATS[kind].controls
    files = documents(template, [*TAGS, opening, placeholder, closing])
    config = TowerConfig(kind, layers=1, dim=4, hidden_dim=4, heads=1, output_dim=4, rope_theta=100, patch=16, merge=2)
    tokenizer = Tokenizer(files)
    prompt = ChatTemplate(files, tokenizer, lambda: Preprocessor(config, "", 12)).encode_messages(
        [our_message(*turn) for turn in turns], Rendering(think=True)
    )
    (theirs,), _ = render_jinja_template(
        [[their_message(*turn) for turn in turns]],
        chat_template=template,
        add_generation_prompt=True,
        enable_thinking=True,
    )
    if (kind, name) == ("gemma4", "result"):  # This version drops the image. Later ones put it here.
        theirs = theirs.replace("<tool_response|>", f"<tool_response|>{placeholder}")
    # Their processors then repeat the placeholder. Gemma's adds the tokens around it too.
    written = placeholder if kind == "gemma4" else opening + placeholder + closing
    assert theirs.count(written) == len(prompt.images) > 0
    assert tokenizer.decode(prompt) == theirs.replace(written, prompt.images[0].text)
