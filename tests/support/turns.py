"""A scripted turn, through the real sampler, grammar and transcript, with no model."""

import functools
import itertools
import re
from dataclasses import dataclass, field

import numpy as np

from colibri_client.chat import inkling
from colibri_client.chat.messages import Tool, Toolset
from colibri_client.chat.tokenizer import DSML, Tokenizer
from colibri_client.chat.tools.choice import grammar_for, syntax_of
from colibri_client.chat.tools.invoke import DsmlV4, MiniMax
from colibri_client.chat.tools.json_calls import DeepSeek, Kimi
from colibri_client.chat.tools.parser import ToolCallParser
from colibri_client.generation.options import Options
from colibri_client.generation.output import OutputProcessor
from colibri_client.generation.report import Report
from colibri_client.generation.sampling import Sampler
from tests.support import tiny
from tests.support.api import tokenizer_with

GREP = {"type": "object", "properties": {"pattern": {"type": "string"}, "limit": {"type": "integer"}}}
TOOLS = [Tool("now", "", {}), Tool("grep", "", GREP)]

_THINK, _WRAPPER = ["<think>", "</think>"], ["<tool_call>", "</tool_call>"]
_GLM = [*_THINK, *_WRAPPER, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_DEEPSEEK = [*_THINK, DeepSeek.opening, DeepSeek.closing, *DeepSeek.inner]
_MISTRAL = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"]
# What tells its template from the others, and its marker tokens.
FAMILIES = {
    "qwen3": ("<tool_call>", _THINK + _WRAPPER),
    "coder": ("<function=", _THINK + _WRAPPER),
    "glm-4.5": ("<arg_key>", _GLM),
    "glm-5": ("<arg_key></arg_key><arg_value>", _GLM),
    "gemma": ("<|tool_call>", ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']),
    "granite": ("<|tool_call|>", ["<|tool_call|>"]),
    "mixtral": ("[TOOL_CALLS]", _MISTRAL),
    "mistral": ("[TOOL_CALLS][CALL_ID][ARGS]", _MISTRAL),
    "deepseek-3": (DeepSeek.opening + "```json", _DEEPSEEK),
    "deepseek-3.1": (DeepSeek.opening, _DEEPSEEK),
    "deepseek-3.2": (DSML, [*_THINK, DSML]),
    "deepseek-4": (DsmlV4.opening, [*_THINK, DSML]),
    "inkling": (inkling.CALL, [inkling.START, inkling.THINKING, inkling.TEXT, inkling.CALL, inkling.END]),
    "kimi": (Kimi.opening, [*_THINK, Kimi.opening, Kimi.closing, *Kimi.inner]),
    "minimax": (MiniMax.opening, [*_THINK, MiniMax.opening, MiniMax.closing]),
}


class ForbiddenError(Exception):
    """The grammar masks a token of the script."""


@dataclass
class Turn:
    text: str
    calls: list = field(default_factory=list)
    reasoning: str = ""
    pieces: list = field(default_factory=list, compare=False, repr=False)


@functools.cache
def tokenizer_of(family, words=()):
    """A token for each byte, each marker and each of the words."""
    tokenizer = tokenizer_with(FAMILIES[family][1])
    tokenizer.add_tokens(list(words))
    return Tokenizer(tiny.documents() | {"tokenizer.json": tokenizer.to_str()})


def cut_up(family, text, cuts):
    """A tokenizer and its tokens for the text, whose plain stretches are cut at these positions alone."""
    markers = FAMILIES[family][1]
    edges = {0, len(text), *cuts}
    for marker in re.finditer("|".join(map(re.escape, markers)), text):
        edges = edges - set(range(*marker.span())) | set(marker.span())
    parts = [text[start:end] for start, end in itertools.pairwise(sorted(edges))]
    words = [each for each in parts if each not in markers and len(each) > 1]
    tokenizer = tokenizer_of.__wrapped__(family, words)
    return tokenizer, [token for part in parts for token in tokenizer.encode_raw(part)]


def play_tokens(tokenizer, tokens, syntax=None, toolset=None, prompt="Hi", answer=None, is_cut=False, raw=False):
    grammar = grammar_for(syntax, toolset, answer, raw) if toolset else answer
    calls = ToolCallParser(syntax, toolset) if toolset and toolset.choice != "none" else None
    options, report = Options(temperature=0, grammar=grammar, raw=raw), Report()
    before = tokenizer.encode_raw(prompt)
    sampler = Sampler(tokenizer, before, options, calls.markers if calls else ())
    transcript, pieces = OutputProcessor(tokenizer, before, options, report, calls, sampler.constraint), []
    for position, token in enumerate(tokens if is_cut else [*tokens, min(tokenizer.end_tokens)]):
        logits = np.zeros(tokenizer.size, np.float32)
        logits[token] = 1
        if sampler.choose(logits, position) != token:
            raise ForbiddenError(f"{tokenizer.decode([token])!r} after {tokenizer.decode(tokens[:position])!r}")
        ending = "stop" if sampler.is_complete else "length" if is_cut and position == len(tokens) - 1 else None
        pieces += filter(None, [transcript.add(token, None, ending)])
        if report.finish_reason:
            break
    found = [(call.name, call.arguments) for piece in pieces for call in piece.calls]
    return Turn("".join(each.text for each in pieces), found, "".join(each.reasoning for each in pieces), pieces)


def play(family, text, tools=TOOLS, mode="auto", cuts=None, is_parallel=True, **options):
    """`mode` is a tool choice, or "strict"."""
    tokenizer = tokenizer_of(family)
    tokenizer, tokens = (tokenizer, tokenizer.encode_raw(text)) if cuts is None else cut_up(family, text, cuts)
    tools = [Tool(each.name, "", each.parameters, each.is_strict or mode == "strict") for each in tools]
    toolset = Toolset(tools, "auto" if mode == "strict" else mode, None, is_parallel) if tools else None
    return play_tokens(tokenizer, tokens, syntax_of(FAMILIES[family][0], tokenizer.control_tokens), toolset, **options)
