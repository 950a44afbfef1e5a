"""Holding an answer to a grammar. Every kind of grammar is first written as Lark, in llguidance's dialect."""

import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from colibri_client.generation.messages import Schema
from colibri_client.generation.reasoning import ReasoningScanner
from colibri_client.generation.tokenizer import Tokenizer
from colibrid.errors import ColibriError

T = TypeVar("T")

MAX_GRAMMAR_CHARACTERS = 1 << 22
# llguidance follows references by recursion, with up to 8 KiB a level, and an overflow would end the process.
MAX_CHAIN, _STACK_BYTES, _SIZING_STACKS = 10_000, 1 << 28, threading.Lock()
# With free white space a model can pad for ever, and little would be forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
# GBNF is matched a character at a time, which takes more steps than the default allows.
_MAX_STEP_ITEMS = 5_000_000


class GrammarError(ColibriError):
    """A grammar is bad, or can't go on. The request is at fault."""


def check_chain(levels: int) -> None:
    if levels > MAX_CHAIN:
        raise GrammarError(f"bad grammar: its references could nest {levels} deep, of {MAX_CHAIN} allowed")


def _longest_chain(schema: Schema) -> int:
    """At most: each reference is followed once, from the deepest place that has it."""
    depths, level, depth = dict[str, int](), list[object]([schema]), 0
    while level:
        depth += 1
        depths |= {str(each["$ref"]): depth for each in level if isinstance(each, dict) and "$ref" in each}
        inner = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [each for values in inner for each in values]
    return sum(depths.values())


def _on_deep_stack(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1) as thread, _SIZING_STACKS:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            result = thread.submit(work)
        finally:
            threading.stack_size(usual)
    return result.result()


def json_value(schema: Schema, is_strict: bool = True) -> str:
    """A Lark expression. Unless it is strict, keywords that can't be enforced are passed over."""
    check_chain(_longest_chain(schema))
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | ({} if is_strict else _LENIENT)})}"


def from_schema(schema: Schema, is_strict: bool = True) -> str:
    return f"start: {json_value(schema, is_strict)}"


def from_regex(pattern: str) -> str:
    """The whole answer must match."""
    from llguidance import regex_to_lark

    check_size(len(pattern))
    return f"start: /{regex_to_lark(pattern, 'd')}/" if pattern else 'start: ""'


def from_choices(choices: list[str]) -> str:
    if not choices:
        raise GrammarError("bad grammar: there is nothing to choose from")
    return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}"


def _described(problem: str) -> str:
    """Its positions and excerpts are of our Lark, which the user never wrote."""
    lines = [line for line in problem.splitlines() if not line.lstrip().partition(" | ")[0].isdigit()]
    joined = " ".join(line.strip() for line in lines if line.strip(" ^"))
    return re.sub(r"^at \d+\(\d+\): | while processing.*|; try avoiding.*| ?<non-verbose/>", "", joined)[:500]


def check_size(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(f"bad grammar: it comes to {characters} characters, of {MAX_GRAMMAR_CHARACTERS} allowed")


def check_grammar(grammar: str) -> str:
    """As far as can be told without a tokenizer."""
    from llguidance import LLMatcher

    check_size(len(grammar))
    is_bad, problems = _on_deep_stack(
        lambda: LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(grammar))
    )
    if is_bad:
        raise GrammarError(f"bad grammar: {_described(problems[0])}")
    return grammar


class Constraint:
    """Reasoning is free: the grammar begins where the answer does."""

    def __init__(self, grammar: str, tokenizer: Tokenizer, reasoning: ReasoningScanner) -> None:
        from llguidance import LLMatcher, LLParserLimits  # slow to import, and most answers need no grammar

        check_size(len(grammar))
        limits = LLParserLimits(step_max_items=_MAX_STEP_ITEMS, verbose_errors=False)
        guidance, source = tokenizer.guidance, LLMatcher.grammar_from_lark(grammar)
        self._matcher = _on_deep_stack(lambda: LLMatcher(guidance, source, log_level=0, limits=limits))
        self._tokenizer, self._opening, self._closing = tokenizer, reasoning.opening, reasoning.closing
        self._is_reasoning = reasoning.is_open
        self._preludes = [self._opening] if reasoning.may_open and self._opening is not None else []
        if not self._matcher.is_error():
            self._matcher.compute_bitmask()  # some faults show only now
        if self._matcher.is_error():
            raise GrammarError(f"bad grammar: {_described(self._matcher.get_error())}")

    def allowed(self) -> NDArray[np.bool_]:
        if self._is_reasoning:
            mask = np.ones(self._tokenizer.size, np.bool_)
            mask[[token for token in self._tokenizer.end_tokens if token < len(mask)]] = False
            return mask
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        self._check()
        mask[self._preludes] = True
        return mask

    def accept(self, token: int) -> None:
        preludes, self._preludes = self._preludes, []
        if self._is_reasoning:
            if token == self._closing:  # models leave a line here, which is not shown
                self._is_reasoning, self._preludes = False, self._tokenizer.line_breaks
        elif token in preludes:
            self._is_reasoning = token == self._opening
        else:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"the grammar can't go on: {_described(self._matcher.get_error())}")

    def forced(self) -> list[int]:
        return [] if self._is_reasoning or self._preludes else self._matcher.compute_ff_tokens()

    @property
    def is_complete(self) -> bool:
        """Only the end of the turn could follow, and that isn't worth a forward pass."""
        return not self._is_reasoning and self._matcher.is_stopped()
