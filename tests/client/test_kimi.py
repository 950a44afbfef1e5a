"""Kimi K2 is DeepSeek V3 with a tiktoken vocabulary."""

import base64
import json

import numpy as np
import pytest

from colibri_client.chat.messages import Call, Message, Tool
from colibri_client.chat.template import ChatTemplate, Rendering
from colibri_client.chat.tokenizer import Tokenizer
from colibrid.common.errors import ColibriError
from tests.client.test_logits import logits_of
from tests.support import tiny

WORDS = ["ab", "bc", "abc", "蜂".encode()[:2], "蜂", "a蜂", "whole"]
SPECIAL = 256 + len(WORDS)


def documents(words=WORDS, line_end="\n", **settings):
    tokens = [bytes([byte]) for byte in range(256)] + [x if isinstance(x, bytes) else x.encode() for x in words]
    lines = [f"{base64.b64encode(token).decode()} {rank}{line_end}" for rank, token in enumerate(tokens)]
    added = {len(tokens) + 2 * index: {"content": each, "special": True} for index, each in enumerate(tiny.CONTROLS)}
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added} | settings
    settings |= {"eos_token": tiny.CONTROLS[0]}
    return {"tiktoken.model": "".join(lines), "tokenizer_config.json": json.dumps(settings)}


def test_the_lowest_rank_merges_first_and_han_stays_apart():
    tokenizer = Tokenizer(documents(line_end="\r\n\r\n"))
    assert tokenizer.encode_raw("abcbc") == [258, 257]
    assert tokenizer.encode_raw("a蜂\nwhole<|role|>") == [ord("a"), 260, ord("\n"), 262, SPECIAL + 2]
    assert (tokenizer.size, tokenizer.end_tokens) == (SPECIAL + 256, {SPECIAL})
    assert tokenizer.decode(tokenizer.encode_plain("<|role|> é\x00\x7f\xad")) == "<|role|> é\x00\x7f\xad"


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"tiktoken.model": "YQ== 0\n<html>"}, "line 2"),
        ({"tiktoken.model": "YQ== 0"}, "lacks some tokens"),
        (documents(["ab", "ab"]), "has one twice"),
        (documents(tokenizer_class="Other"), "only Kimi's"),
    ],
)
def test_a_vocabulary_that_we_would_misread_is_refused(changed, cause):
    with pytest.raises(ColibriError, match=cause):
        Tokenizer(documents() | changed)


def test_it_computes_as_deepseek_and_chats_when_it_is_pulled(sandbox, tmp_path):
    sizes = tiny.REFERENCES["deepseek"] | {"vocab_size": SPECIAL + 256, "eos_token_id": SPECIAL}
    unused = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)}  # which its own code saves
    folder = tiny.write_model(
        tmp_path / "kimi", edit=lambda weights: weights.update(unused), **sizes | {"model_type": "kimi_k2"}
    )
    (folder / "tokenizer.json").unlink()
    for name, text in documents(chat_template=tiny.TEMPLATE).items():
        (folder / name).write_text(text)
    assert logits_of(folder).tobytes() == logits_of(tiny.write_model(tmp_path / "deepseek", **sizes)).tobytes()
    assert "Warning" not in sandbox.colibrid("pull", folder, "--name=pulled").stderr
    prompt = sandbox.answer("pulled", "abc", "--show-prompt")["token_ids"]
    assert prompt[:8] == [SPECIAL + 2, *b"user", SPECIAL + 4, 258, SPECIAL]


def test_earlier_calls_get_ids_of_the_models_own_kind():
    ids = "{{ m.tool_call_id }}{{ m.tool_calls | map(attribute='id') | join }}"
    given = documents(chat_template="{# <|tool_call_begin|> #}{% for m in messages %}" + ids + " {% endfor %}")
    tokenizer = Tokenizer(given)
    calls = [Call("ls", {}), Call("pwd", {})]
    messages = [Message("assistant", "", calls=calls), *(Message("tool", "", call_id=each.id) for each in calls[::-1])]
    tokens = ChatTemplate(given, tokenizer).encode_messages(messages, Rendering([Tool("ls", "", {})]))
    assert tokenizer.decode(tokens).split() == ["functions.ls:0functions.pwd:1", "functions.pwd:1", "functions.ls:0"]
