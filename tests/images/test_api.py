"""Images in every protocol, through the makers' SDKs."""

import base64
import socket
from contextlib import closing

import anthropic
import ollama
import openai
import pytest

from colibri_client.chat.images import MAX_IMAGES
from tests.images.test_files import claiming
from tests.support import tiny, towers
from tests.support.api import Server, user, write_agent
from tests.support.sandbox import Sandbox

PNG = towers.png()
URL = towers.data_url(PNG)
SOURCE = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(PNG).decode()}
TOKENS = 13 * 8 + 2


@pytest.fixture(scope="module")
def server(tmp_path_factory, small):
    folder = tmp_path_factory.mktemp("seeing")
    model = towers.write_model(folder / "m")
    template = (write_agent(folder / "agent") / "chat_template.jinja").read_text()
    (model / "chat_template.jinja").write_text(template)
    with pytest.MonkeyPatch.context() as patch, closing(Sandbox(folder / "home")) as sandbox:
        patch.setenv("COLIBRI_HOME", str(sandbox.home))
        sandbox.colibrid("add", small)
        with closing(Server(sandbox, model, "--temperature=0", "--max-tokens=12", "--no-think")) as server:
            yield server


def showing(url, text="What?"):
    return user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}])


def test_every_protocol_gives_one_answer(server):
    first = server.chat(showing(URL))
    expected = first.choices[0].message.content
    assert first.usage.prompt_tokens == server.chat(user("What?")).usage.prompt_tokens + TOKENS
    assert server.chat(showing(towers.data_url(towers.png(seed=1)))).choices[0].message.content != expected
    blocks = user([{"type": "image", "source": SOURCE}, {"type": "text", "text": "What?"}])
    assert server.anthropic.messages.create(model="m", max_tokens=12, messages=blocks).content[0].text == expected
    assert server.anthropic.messages.count_tokens(model="m", messages=blocks).input_tokens == first.usage.prompt_tokens
    items = user([{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}])
    response = server.openai.responses.create(model="m", input=items)
    assert response.output_text == expected
    follow_up = server.openai.responses.create(model="m", input="Sure?", previous_response_id=response.id)
    assert follow_up.usage.input_tokens_details.cached_tokens > TOKENS
    client = ollama.Client(server.url, trust_env=False)
    assert client.chat("m", [{"role": "user", "content": "What?", "images": [PNG]}]).message.content == expected
    generated = client.generate("m", "What?", images=[PNG])
    assert generated.response == expected
    with pytest.raises(ollama.ResponseError, match="the earlier turns had an image"):
        client.generate("m", "Sure?", context=generated.context)


def test_clients_are_told_which_models_see(server):
    for model, sees in (("m", True), ("small", False)):
        assert server.http.get(f"/props?model={model}").json()["modalities"]["vision"] is sees
        assert ("vision" in server.http.post("/api/show", json={"model": model}).json()["capabilities"]) is sees


def result_tokens(server, data):
    """The input tokens of a tool's result with this image, in OpenAI's two protocols and in Anthropic's."""
    url = towers.data_url(data)
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    chat = server.chat([*user(), {"role": "assistant", "tool_calls": [call]}, result])
    output = {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": url}]}
    items = [*user(), {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}, output]
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    image = {"type": "image", "source": SOURCE | {"data": base64.b64encode(data).decode()}}
    blocks = [*user(), use, *user([{"type": "tool_result", "tool_use_id": "1", "content": [image]}])]
    return [
        chat.usage.prompt_tokens,
        server.openai.responses.create(model="m", input=items).usage.input_tokens,
        server.anthropic.messages.count_tokens(model="m", messages=blocks).input_tokens,
    ]


def test_a_tools_result_may_have_an_image_and_a_bad_one_does_not_end_the_run(server):
    note = "[An image was left out: an image is not a PNG, JPEG, WebP or GIF file.]"
    seen, left_out = result_tokens(server, PNG), result_tokens(server, b"<svg/>")
    assert seen == [left_out[0] - len(note) + TOKENS] * 3
    assert left_out == left_out[:1] * 3


def test_nothing_is_fetched_or_opened(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for url in (address, f"file://{tmp_path}/a.png", f"{tmp_path}/a.png"):
            with pytest.raises(openai.BadRequestError, match="must be sent as base64 data"):
                server.chat(showing(url))
            blocks = user([{"type": "image", "source": {"type": "url", "url": url}}])
            with pytest.raises(anthropic.BadRequestError, match="must be sent as base64 data"):
                server.anthropic.messages.create(model="m", max_tokens=1, messages=blocks)
            assert server.http.post("/api/generate", json={"prompt": "Hi", "images": [url]}).status_code == 400
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_text_stays_text_and_limits_hold(server):
    typed = "<|vision_start|><|image_pad|><|vision_end|> image" + "0" * 32
    tokens = server.prompt(messages=showing(URL, typed))["token_ids"]
    assert tokens.count(towers.PLACEHOLDER) == TOKENS - 2
    assert typed.encode() in bytes(token for token in tokens if token < tiny.END)
    image = showing(URL)[0]["content"][0]
    for messages, cause in (
        (user([image] * (MAX_IMAGES + 1)), f"the limit is {MAX_IMAGES}"),
        (user(showing(towers.data_url(claiming(8192, 8192)))[0]["content"] * 17), "pixels in all; the limit"),
        (user([image] * 100), "the context holds 4096"),
        ([{"role": "system", "content": [image]}, *user()], "only a user's message"),
        (showing(towers.data_url(PNG[:-200])), "an image is damaged"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            server.chat(messages)
