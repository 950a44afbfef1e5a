"""llguidance, with a bound on its work. Whatever may be slow runs on another thread, without the GIL."""

import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from colibrid.common.errors import ColibriError

if TYPE_CHECKING:  # it is slow to import, and most answers need no grammar
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

T = TypeVar("T")

MAX_GRAMMAR_CHARACTERS = 1 << 22
# llguidance follows references by recursion, with up to 8 KiB a level, and an overflow would end the process.
MAX_CHAIN, _DEEP_STACK_BYTES, _SIZING_STACKS = 10_000, 1 << 28, threading.Lock()

# llguidance counts Earley items, but under an ambiguous grammar one item can cost 400 times what another does. So the
# real limit is processor time, which other load doesn't use up: an allowance, part of which each token earns back.
# What it earns is about ten times what llama.cpp's sample grammars need, which grows with the vocabulary.
_ALLOWANCE_SECONDS, _EARNED_SECONDS, _EARNED_SECONDS_PER_ENTRY = 1.0, 0.005, 4e-7
_COMPILE_SECONDS = 10.0
_QUICK_MASK_SECONDS = 0.01  # after such a mask, a step that holds the GIL is too short to hold others up
_TOO_SLOW = (
    "it takes too long to find which tokens it allows. It is probably ambiguous, as `x ::= x x` and `(a+)+` are: "
    "write it so that a text can match in only one way"
)


class GrammarError(ColibriError):
    """A grammar is bad, or can't go on. The request is at fault."""


def check_chain(levels: int) -> None:
    if levels > MAX_CHAIN:
        raise GrammarError(f"bad grammar: its references could nest {levels} deep, of {MAX_CHAIN} allowed")


def check_size(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise GrammarError(f"bad grammar: it comes to {characters} characters, of {MAX_GRAMMAR_CHARACTERS} allowed")


def _limits() -> "LLParserLimits":
    """Above the defaults: GBNF is matched a character at a time, and an optional property is four items in a row."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        step_max_items=1_000_000,
        max_items_in_row=20_000,
        initial_lexer_fuel=10_000_000,
        step_lexer_fuel=5_000_000,
        verbose_errors=False,
    )


def _run_within(seconds: float, work: Callable[[], T], stack_bytes: int = 0) -> tuple[T, float]:
    """Its result, and the processor time that it took. Raises TimeoutError once that passes `seconds`."""
    clock = Future[int]()
    outcome = Future[tuple[T, float]]()

    def run() -> None:
        clock.set_result(time.pthread_getcpuclockid(threading.get_ident()))
        try:
            outcome.set_result((work(), time.thread_time()))
        except BaseException as error:  # a panic in Rust is no Exception
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="grammar", daemon=True)
    with _SIZING_STACKS:
        usual = threading.stack_size(stack_bytes)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    while not wait([outcome], timeout=0.05).done:
        with suppress(OSError):  # the thread has just ended
            if time.clock_gettime(clock.result()) > seconds:
                # It can't be interrupted. It runs on to llguidance's own limit, on whatever processor is idle.
                assert thread.native_id is not None
                os.setpriority(os.PRIO_PROCESS, thread.native_id, 19)
                break
    return outcome.result(timeout=0)


def compiling(work: Callable[[], T]) -> T:
    """Run something that compiles grammars, on a stack that is deep enough."""
    try:
        return _run_within(_COMPILE_SECONDS, work, _DEEP_STACK_BYTES)[0]
    except TimeoutError:
        raise GrammarError(f"bad grammar: it takes over {_COMPILE_SECONDS:.0f} s to compile. Make it smaller") from None


def _described(problem: str) -> str:
    """Its positions and excerpts are of our Lark, which the user never wrote."""
    if "Too many items" in problem or "Current row has" in problem:
        return "it allows too many readings of one text. Make it less ambiguous, or give it fewer alternatives"
    lines = [line for line in problem.splitlines() if not line.lstrip().partition(" | ")[0].isdigit()]
    joined = " ".join(line.strip() for line in lines if line.strip(" ^"))
    noise = r"^at \d+\(\d+\): |failed to compile JSON schema: | while processing.*|\. Enable .*| ?<non-verbose/>"
    return re.sub(noise, "", joined)[:500]


def problem_with(grammar: str) -> str | None:
    """As far as can be told without a tokenizer. Call it within `compiling`."""
    from llguidance import LLMatcher

    check_size(len(grammar))
    is_bad, problems = LLMatcher.validate_grammar_with_warnings(grammar, limits=_limits())
    return _described(problems[0]) if is_bad else None


class Matcher:
    """A place in a grammar. Only a token that is `allowed` may be accepted."""

    def __init__(self, matcher: "LLMatcher", tokenizer: "LLTokenizer") -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._allowance = _ALLOWANCE_SECONDS
        self._mask_seconds = 0.0
        self._mask: NDArray[np.bool_] | None = None
        self._problem = ""  # why there is no mask

    @classmethod
    def compile(cls, grammar: str, tokenizer: "LLTokenizer") -> "Matcher":
        from llguidance import LLMatcher

        check_size(len(grammar))
        matcher = cls(compiling(lambda: LLMatcher(tokenizer, grammar, log_level=0, limits=_limits())), tokenizer)
        matcher.allowed("bad grammar")  # some faults show only now
        return matcher

    def copy(self) -> "Matcher":
        copy = Matcher(self._matcher.deep_copy(), self._tokenizer)
        copy._mask = self._mask
        copy._mask_seconds = self._mask_seconds
        return copy

    def allowed(self, failure: str = "the grammar can't go on") -> NDArray[np.bool_]:
        """Whether each token may come next. The array is not the caller's to change."""
        if self._mask is None and not self._problem:
            self._compute_mask()
        if self._mask is None:
            raise GrammarError(f"{failure}: {self._problem}")
        return self._mask

    def _compute_mask(self) -> None:
        try:
            bias, self._mask_seconds = _run_within(self._allowance, self._matcher.compute_logit_bias)
        except TimeoutError:
            self._problem = _TOO_SLOW
            return
        if self._matcher.is_error():
            self._problem = _described(self._matcher.get_error())
        elif self._mask_seconds > self._allowance:
            self._problem = _TOO_SLOW
        else:
            earned = _EARNED_SECONDS + _EARNED_SECONDS_PER_ENTRY * len(bias)
            self._allowance = min(_ALLOWANCE_SECONDS, self._allowance - self._mask_seconds + earned)
            self._mask = np.frombuffer(bias, np.uint8) > 0

    def accept(self, token: int) -> None:
        """It costs no more than the mask did, which tried this token among the others."""
        if self._mask_seconds < _QUICK_MASK_SECONDS:
            self._matcher.consume_token(token)
        else:  # llguidance gives up the GIL here only for a batch of at least two
            from llguidance import LLExecutor, LLMatcher

            idle = LLMatcher(self._tokenizer, 'start: ""', log_level=0)
            LLExecutor(1).consume_token_par([(self._matcher, token), (idle, self._tokenizer.eos_token)])
        self._mask = None
        if self._matcher.is_error():
            raise GrammarError(f"the grammar can't go on: {_described(self._matcher.get_error())}")

    def forced(self) -> list[int]:
        """The tokens that are sure to come next. Finding them holds the GIL, so it is done only where it is quick."""
        with suppress(GrammarError):  # `allowed` raises it again, after the tokens so far have been shown
            if np.count_nonzero(self.allowed()) == 1 and self._mask_seconds < _QUICK_MASK_SECONDS:
                return self._matcher.compute_ff_tokens()
        return []

    @property
    def is_complete(self) -> bool:
        return not self._problem and self._matcher.is_stopped()
