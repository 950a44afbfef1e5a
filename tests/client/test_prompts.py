"""From messages to tokens: start and end tokens, and templates with habits of their own."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from colibri_client import ColibriError
from colibri_client.chat import tokenizer as tokenizer_module
from colibri_client.chat.context import Context
from colibri_client.chat.messages import Call, Message, Tool
from colibri_client.chat.template import ChatTemplate, Rendering
from colibri_client.chat.tokenizer import DSML, Tokenizer
from colibri_client.chat.turns import alternating, fold_system_messages
from colibri_client.generation.options import choose_options, model_defaults
from colibri_client.generation.sampling import Sampler
from colibrid.common.errors import ContextFullError
from colibrid.formats.gguf.vocabulary import vocabulary_documents
from tests.support import tiny
from tests.support.api import TAGS, TEMPLATE, tokenizer_with

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
)
SYSTEM_FIRST = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('first') }}{% endif %}"
    "{{ m.role[0] }}[{{ m.content }}]{% endfor %}"
)
DROPPING_SYSTEM = "{% for m in messages if m.role != 'system' %}{{ m.role[0] }}[{{ m.content }}]{% endfor %}"
IN_PLACE = "{% for m in messages %}{{ m.role[0] }}[{{ m.content }}]{% endfor %}"


def said(*turns):
    """Each is a role's first letter, and then the text."""
    roles = {role[0]: role for role in ("system", "user", "assistant", "tool")}
    return [Message(roles[turn[0]], turn[1:]) for turn in turns]


def documents(source=TEMPLATE, tags=TAGS, family="granitemoe", **settings):
    return tiny.documents(model_type=family) | {
        "tokenizer.json": tokenizer_with(tags).to_str(),
        "tokenizer_config.json": json.dumps({"eos_token": "<|end|>", "chat_template": source} | settings),
    }


def gguf_documents(template="", **listed):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in listed.items()}
    return vocabulary_documents(metadata | {"tokenizer.chat_template": template}, Path("m.gguf"))


def tokens_of(files, messages, **rendering):
    return ChatTemplate(files, Tokenizer(files)).encode_messages(messages, Rendering(**rendering))


def text_of(files, messages, **rendering):
    return Tokenizer(files).decode(tokens_of(files, messages, **rendering))


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s><s>"])
def test_a_model_that_wants_a_start_token_gets_exactly_one(start):
    files = gguf_documents(
        start + "{{ messages[0].content }}",
        model="llama",
        tokens=["<unk>", "<s>", "</s>", "▁", "a", "▁a", *BYTES],
        token_type=[2, 3, 3, 1, 1, 1] + [6] * 256,
        bos_token_id=1,
    )
    assert tokens_of(files, said("ua")) == [1, 5]
    assert [Tokenizer(files).encode_raw(text) for text in ("a", "<s>a")] == [[1, 5]] * 2


@pytest.mark.parametrize(
    ("family", "settings", "start"),
    [("gemma4_text", {}, [259]), ("deepseek_v3", {"add_bos_token": True}, [259]), ("olmoe", {}, [])],
)
def test_a_start_token_that_the_tokenizer_leaves_to_the_template(family, settings, start):
    tokenizer = Tokenizer(documents(tags=["<bos>"], family=family, bos_token="<bos>", **settings))
    assert (tokenizer.start_tokens, tokenizer.encode_raw("ab")) == (start, [*start, *b"ab"])


def test_an_end_token_of_the_normal_type_ends_a_turn_and_an_html_tag_does_not():
    tokens = ["<bos>", "<eos>", "<turn|>", "</s>", ",", *BYTES]
    files = gguf_documents(model="gemma4", tokens=tokens, token_type=[1, 1, 3, 1, 1] + [6] * 256, eos_token_id=2)
    gemma = Tokenizer(files)
    assert (gemma.end_tokens, gemma.text_stream()(3)) == ({1, 2}, "</s>")
    assert 1 not in gemma.encode_plain("<eos>")
    assert 259 in Tokenizer(documents(tags=["<|im_end|>"])).end_tokens


def test_a_pasted_marker_changes_only_its_own_tokens():
    letters = ["<s>", "</s>", "▁", *"[]<>/sHiYoBye", "▁["]
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(letters)}, [("▁", "[")]))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    pieces.add_special_tokens(letters[:2])
    source = "<s>{% for m in messages %}[{{ m.content }}]</s>{% endfor %}"
    files = {"tokenizer.json": pieces.to_str(), "chat_template.jinja": source}
    plain, pasted = (tokens_of(files, said("uHi", "aYo", last)) for last in ("uBye", "uBye <s>"))
    assert plain == pieces.encode("<s>[Hi]</s>[Yo]</s>[Bye]</s>").ids
    assert pasted == [*plain[:-2], *map(letters.index, "▁<s>"), *plain[-2:]]


def test_reasoning_at_the_start_of_an_assistants_text_is_the_templates_to_strip():
    files = documents("{% for m in messages %}[{{ m.content.split('</think>')[-1] }}]{% endfor %}")
    block = "<think>secret</think>"
    assert bytes(tokens_of(files, said(f"a\n{block}Hello {block}"))).decode() == f"[Hello {block}]"
    assert bytes(tokens_of(files, said("asecret\n</think>Hello"))).decode() == "[Hello]"
    assert bytes(tokens_of(files, said("aUse `</think>`"))).decode() == "[Use `</think>`]"
    assert tokens_of(files, said("a<think>So"), ending="continued") == [*b"[", 259, *b"So"]
    for role in "ut":
        assert bytes(tokens_of(files, said(f"{role}{block}Hi"))).decode() == f"[{block}Hi]"


@pytest.mark.parametrize(
    ("source", "turns", "expected"),
    [
        (IN_PLACE, ["uHi", "aHello", "sFrench", "uBye"], "u[Hi]a[Hello]s[French]u[Bye]"),
        (SYSTEM_FIRST, ["sA", "uHi", "aHello", "sFrench", "uBye"], "s[A]u[Hi]a[Hello]u[French\n\nBye]"),
        (SYSTEM_FIRST, ["uHi", "aHello", "t1", "sFrench", "t2"], "u[Hi]a[Hello]t[1]t[2]u[French]"),
        (DROPPING_SYSTEM, ["sA", "uHi", "sFrench"], "u[A\n\nHi\n\nFrench]"),
        (ALTERNATING, ["sA", "uHi", "aHello", "sFrench"], "[A\n\nHi][Hello][French]"),
        (ALTERNATING, ["uHi", "uthere"], "[Hi\n\nthere]"),
    ],
)
def test_messages_are_rearranged_only_for_a_template_that_needs_it(source, turns, expected):
    assert text_of(documents(source), said(*turns)) == expected


@given(roles=st.lists(st.sampled_from("suat"), max_size=8))
def test_rearranging_keeps_every_text(roles):
    messages = said(*(f"{role}{number}" for number, role in enumerate(roles)))
    joined = alternating(fold_system_messages(messages, keep_first=False))
    assert sorted(" ".join(each.content for each in joined).split()) == [each.content for each in messages]
    assert [each for each in joined if each.role == "tool"] == [each for each in messages if each.role == "tool"]
    assert not any(pair in "".join(each.role[0] for each in joined) for pair in ("s", "uu", "aa", "tu"))


def test_a_prompt_for_an_answer_never_ends_in_a_closed_turn():
    source = (
        "{% for m in messages %}<|turn>{{ m.content }}CLOSE{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role == 'user' %}<|turn>model\n{% endif %}"
    )
    for closing in ("<turn|>\n", "<|end|>"):
        files = documents(source.replace("CLOSE", closing), ["<|turn>", "<turn|>"])
        for turns in (["uHi"], ["uHi", "aChecking", "t12"]):
            assert text_of(files, said(*turns)).endswith(f"{turns[-1][1:]}{closing}<|turn>model\n")


def test_a_template_for_tools_serves_the_requests_that_have_some():
    listed = documents([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": TEMPLATE}])
    metadata = {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.tokens": BYTES, "tokenizer.chat_template": "plain"}
    from_gguf = vocabulary_documents(metadata | {"tokenizer.chat_template.tool_use": TEMPLATE}, Path("m.gguf"))
    for files in (listed, from_gguf):
        assert text_of(files, said("uHi")) == "plain"
        assert '"now"' in text_of(files, said("uHi"), tools=[Tool("now", "", {})])


def test_a_generation_block_renders_its_body():
    source = "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    assert text_of(documents(source), said("uHi", "aYo")) == "HiYo"


def test_variables_reach_the_template_as_text_and_replace_nothing_of_ours():
    files = documents("{{ mood.words[0] }}{{ thinking }}")
    assert tokens_of(files, said("uHi"), variables={"mood": {"words": ["<|end|>"]}}) == list(b"<|end|>")
    for name in ("messages", "tools", "eos_token", "bos_token"):
        with pytest.raises(ColibriError, match=f"can't replace {name}"):
            tokens_of(files, said("uHi"), variables={name: ""})


def test_a_continued_message_ends_as_the_template_writes_it():
    for content, expected in (
        ("{{ m.content }}", "u: Count;a: 1, 2, "),
        ("{{ m.content | trim }}", "u: Count;a: 1, 2,"),
    ):
        files = documents(f"{{% for m in messages %}}{{{{ m.role[0] }}}}: {content};{{% endfor %}}")
        assert text_of(files, said("uCount", "a1, 2, "), ending="continued") == expected
    with pytest.raises(ColibriError, match="can't be continued"):
        text_of(documents("nothing"), said("uCount", "a1"), ending="continued")


def test_earlier_reasoning_has_every_name_that_templates_read():
    message = Message("assistant", "", "So", [Call("now", {})])
    source = "{% set m = messages[0] %}{{ m.reasoning_content }}{{ m.reasoning }}{{ m.thinking }}{# <tool_call> #}"
    assert text_of(documents(source), [message]) == "SoSoSo"


@pytest.mark.parametrize("text", ["word ", "<|end|>", "字"])
def test_a_huge_prompt_is_refused_after_encoding_little_of_it(monkeypatch, text):
    files, encode, encoded = documents(), tokenizer_module._encode, []
    monkeypatch.setattr(tokenizer_module, "_encode", lambda *given: encoded.extend(given[1]) or encode(*given))
    tokenizer, huge = Tokenizer(files), text * 400_000
    with pytest.raises(ContextFullError, match=r"over \d+ tokens, and the context holds 2048"):
        ChatTemplate(files, tokenizer).encode([{"role": "user", "content": huge}], context=Context(2048))
    with pytest.raises(ContextFullError):
        tokenizer.encode_raw(huge, Context(2048))
    assert sum(map(len, encoded)) < 200_000


def test_a_long_prompt_that_just_fits_is_encoded_whole():
    tokenizer = Tokenizer(documents())
    assert tokenizer.encode_raw("<|role|>" * 20_000, Context(20_000)) == [tiny.ROLE] * 20_000


def test_a_seed_of_minus_one_is_new_each_time_and_the_models_penalty_applies():
    assert len({choose_options({}, {"seed": -1}).seed for _ in range(5)}) == 5
    defaults = model_defaults({"generation_config.json": '{"repetition_penalty": 5.0, "do_sample": false}'})
    assert [choose_options(defaults, {"repetition_penalty": x}).repetition_penalty for x in (None, 1)] == [5, 1]
    assert choose_options(defaults, {}).temperature == 0


def test_a_bracketed_tag_is_a_control_token_even_if_it_is_not_marked_special():
    plain = tokenizers.Tokenizer.from_str(tiny.tokenizer_json())
    plain.add_tokens(["[TOOL_CALLS]"])
    tokenizer = Tokenizer({"tokenizer.json": plain.to_str()})
    assert tokenizer.encode_plain("[TOOL_CALLS]") == list(b"[TOOL_CALLS]")
    assert tokenizer.guidance.is_special_token(259)


def test_tokens_that_a_model_suppresses_are_never_sampled():
    files = gguf_documents(model="gemma4", tokens=BYTES, suppress_tokens=[255, 999])
    sampler = Sampler(Tokenizer(files), [0], choose_options(model_defaults(files), {"temperature": 0}))
    assert sampler.choose(np.arange(256, dtype=np.float32), 1) == 254


@pytest.mark.parametrize(("asked", "given"), [("low", "low"), ("high", "xhigh"), ("max", "xhigh"), ("minimal", "low")])
def test_a_template_that_refuses_an_effort_gets_the_nearest(asked, given):
    source = "{{ reasoning_effort if reasoning_effort in ('low', 'xhigh') else raise_exception('no such effort') }}"
    documents = tiny.documents() | {"chat_template.jinja": source}
    template = ChatTemplate(documents, Tokenizer(documents))
    assert (
        bytes(template.encode_messages(said("uHi"), Rendering(variables={"reasoning_effort": asked}))).decode() == given
    )


def test_deepseek_v32_chats_and_calls_tools_though_its_release_has_no_template():
    settings = {"tokenizer_config.json": json.dumps({"eos_token": "<|end|>"})}
    vocabulary = {"tokenizer.json": tokenizer_with(["<think>", "</think>", DSML]).to_str()}
    documents = tiny.documents(model_type="deepseek_v32") | settings | vocabulary
    tokenizer = Tokenizer(documents)
    template = ChatTemplate(documents, tokenizer)
    call = Call("now", {"zone": DSML})
    messages = [
        Message("user", "Hi"),
        Message("assistant", "", "Hm.", [call]),
        Message("tool", "Noon", call_id=call.id),
    ]
    tokens = template.encode_messages(messages, Rendering(think=True))
    parameter = f'<{DSML}parameter name="zone" string="true">{DSML}</{DSML}parameter>'
    calls = f'<{DSML}function_calls>\n<{DSML}invoke name="now">\n{parameter}\n</{DSML}invoke>\n</{DSML}function_calls>'
    results = "<function_results>\n<result>Noon</result>\n</function_results>"
    assert tokenizer.decode(tokens).endswith(f"<think>Hm.</think>\n\n{calls}<|end|>\n\n{results}\n\n<think>")
    assert tokens.count(tokenizer.control_tokens[DSML]) == 6  # The argument's stays text.
    assert '"name": "now"' in tokenizer.decode(template.encode_messages(messages, Rendering([Tool("now", "", {})])))
