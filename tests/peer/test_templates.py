"""The templates of DeepSeek V4 and Inkling that llama.cpp's source comes with."""

import itertools

import pytest

from colibri_client.chat.branches import likely_branches
from colibri_client.chat.messages import Call, Message
from colibri_client.chat.template import ChatTemplate
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.chat.tools.inkling import Inkling
from colibri_client.chat.tools.invoke import Dsml, DsmlV4
from tests.client.test_deepseek_and_glm import CHAT, STOP, USER, V4
from tests.client.test_prompts import documents, text_of, tokens_of
from tests.peer.test_converter import source  # noqa: F401
from tests.support import inkling_chat
from tests.support.turns import TOOLS, Turn, play

pytestmark = pytest.mark.timeout(1200)
V4_FILES = ["deepseek-ai-DeepSeek-V4", "deepseek-ai-DeepSeek-V4-Flash-0731"]
INKLING_FILE = "thinkingmachines-Inkling-2-Small"
CALLS = [Call("grep", {"pattern": 'é "<b>"\n', "limit": 5}), Call("now", {})]
CALLING = Message("assistant", "Wait.", "Hm.", CALLS, name="Ann")
RESULTS = [Message("tool", call.name.upper(), call_id=call.id) for call in reversed(CALLS)]


@pytest.fixture
def files_with(source):  # noqa: F811
    def files(name):
        others = documents(tags=[*inkling_chat.TAGS, "<|content_xml|>"]) if "Inkling" in name else V4
        return others | {"chat_template.jinja": (source / f"models/templates/{name}.jinja").read_text()}

    return files


@pytest.mark.parametrize(
    ("name", "syntax"), [("deepseek-ai-DeepSeek-V3.2", Dsml), *((x, DsmlV4) for x in V4_FILES), (INKLING_FILE, Inkling)]
)
def test_each_has_its_own_syntax(files_with, name, syntax):
    files = files_with(name)
    assert type(ChatTemplate(files, Tokenizer(files)).syntax) is syntax


@pytest.mark.parametrize("name", V4_FILES)
def test_our_template_for_v4_writes_the_same_turns(files_with, name):
    system = Message("system", "S")
    conversations = [CHAT, CHAT[:2], [system, *CHAT, system], [system, *CHAT, CALLING, *RESULTS, *CHAT]]
    for messages, think, tools in itertools.product(conversations, [None, False, True], [[], TOOLS]):
        ours, theirs = (text_of(files, messages, think=think, tools=tools) for files in (V4, files_with(name)))
        if tools:  # we introduce them in other words
            ours, theirs = (text[text.index(USER) :] for text in (ours, theirs))
        assert ours == theirs


@pytest.mark.parametrize("name", V4_FILES)
def test_v4s_greatest_effort_has_two_names(files_with, name):
    low, xhigh, greatest = (
        text_of(files_with(name), CHAT, think=True, variables={"reasoning_effort": x}) for x in ("low", "xhigh", "max")
    )
    assert low != xhigh == greatest


@pytest.mark.parametrize("name", [*V4_FILES, INKLING_FILE])
@pytest.mark.parametrize("mode", ["auto", "strict", "required"])
def test_a_turn_as_the_template_writes_it_is_read_back(files_with, name, mode):
    files, text = files_with(name), "" if mode == "required" else "Wait."
    before = text_of(files, CHAT, think=True, tools=TOOLS)
    turn = Message("assistant", text, "Hm.", CALLS, name="Ann")
    after = text_of(files, [*CHAT, turn], think=True, tools=TOOLS, ending="closed")
    assert after.startswith(before)
    written = after.removeprefix(before).removesuffix(STOP).removesuffix(inkling_chat.STOP)
    family, prompt = ("inkling", "Hi") if name == INKLING_FILE else ("deepseek-4", "<think>")
    assert play(family, written, mode=mode, prompt=prompt) == Turn(text, [(x.name, x.arguments) for x in CALLS], "Hm.")


@pytest.mark.parametrize("name", [*V4_FILES, INKLING_FILE])
@pytest.mark.parametrize("think", [False, True])
def test_the_next_prompt_keeps_all_before_the_snapshots(files_with, name, think):
    files, system = files_with(name), Message("system", "S")
    first = tokens_of(files, [system, *CHAT], think=think, tools=TOOLS)
    after_system, last = likely_branches(first, ChatTemplate(files, Tokenizer(files)).turn_marks, near=32)
    later = tokens_of(files, [system, *CHAT, CALLING, *RESULTS, system], think=think, tools=TOOLS)
    other = tokens_of(files, [system, Message("user", "Z")], think=think, tools=TOOLS)
    assert later[: last + 1] == first[: last + 1]
    assert other[: after_system + 1] == first[: after_system + 1]
    assert len(first) - last <= 3
    assert len(other) - after_system <= 7


@pytest.mark.parametrize(
    ("effort", "think", "shown"), [(None, None, "0.9"), (None, False, "0"), ("xhigh", True, "0.99")]
)
def test_inklings_effort(files_with, effort, think, shown):
    text = text_of(files_with(INKLING_FILE), CHAT, think=think, variables={"reasoning_effort": effort})
    assert f"level: {shown}<" in text
