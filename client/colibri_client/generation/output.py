"""From sampled tokens to pieces: whole characters, reasoning, tool calls and stop strings."""

from colibri_client.chat.infill import end_tokens
from colibri_client.chat.message_parser import MessageParser
from colibri_client.chat.messages import Call, CallDelta, PartialCall
from colibri_client.chat.reasoning import ReasoningParser
from colibri_client.chat.stops import StopStringMatcher
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.chat.tools.deltas import CallStream
from colibri_client.chat.tools.in_reasoning import ReasoningCalls
from colibri_client.chat.tools.parser import ToolCallParser
from colibri_client.chat.tools.syntax import without_marks
from colibri_client.generation.constraint import Constraint
from colibri_client.generation.infill import LineLimiter
from colibri_client.generation.options import Options
from colibri_client.generation.report import FinishReason, FullPiece, Logprobs, Report


class OutputProcessor:
    """A `constraint` must have accepted each token before it is added here."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        options: Options,
        report: Report,
        calls: ToolCallParser | None,
        constraint: Constraint | None = None,
    ) -> None:
        self._report = report
        self._calls = calls
        self._constraint = constraint
        self._ends = end_tokens(tokenizer, prompt)
        self._ignores_ends = options.ignore_eos
        self._decode = tokenizer.text_stream(options.raw)
        self._reasoning = ReasoningParser(tokenizer, prompt, options.raw)
        self._stops = StopStringMatcher(options.stop)
        self._lines = LineLimiter(options.line_limits) if options.line_limits else None
        # A grammar follows only those calls in the reasoning that a marker token opens.
        self._reasoning_calls = ReasoningCalls(calls.another(reads_spelled=not constraint)) if calls else None
        self._messages = None
        if tokenizer.message_format and (calls or not options.raw):  # a continued answer may still end in calls
            read_call = calls.read_message if calls else None
            self._messages = MessageParser(tokenizer.message_format, tokenizer.control_tokens, read_call, options.raw)
        self._call_stream = CallStream()
        self._has_answered = False
        self._tokens: list[int] = []
        self._logprobs: list[Logprobs] = []

    def add(self, token: int, logprobs: Logprobs | None, ending: FinishReason | None) -> FullPiece | None:
        """`ending` is why no token can follow this one. There is no piece until there is something to show."""
        if token in self._ends and not self._ignores_ends:
            ending = "stop"
        else:
            self._report.token_ids.append(token)
            self._tokens.append(token)
            self._logprobs += [logprobs] if logprobs else []
        calls: list[Call] = []
        if self._messages:
            thought, text, calls = self._read_messages(self._messages, token, ending)
        else:
            thought, text = self._split(token, is_last=ending is not None)
            if self._calls:
                thought, text, calls = self._find_calls(token, thought, text, ending)
        if self._calls and self._calls.is_done:
            ending = "stop"
        if self._lines:
            text = self._lines.feed(text)
            ending = "length" if self._lines.is_reached else ending
        is_call_interrupted = bool(text or thought or ending)
        text = self._stops.feed(text)
        if self._stops.found:
            calls = []
            ending = "stop"
        deltas = self._call_stream.feed(calls, None if ending else self._partial_call(), is_call_interrupted)
        if ending or deltas:
            text += self._stops.flush()
        return self._piece(text, thought, calls, deltas, ending) if text or thought or deltas or ending else None

    def _partial_call(self) -> PartialCall | None:
        if not self._calls:
            return None
        if not self._messages:
            return self._calls.preview()
        message = self._messages.open_call
        return self._calls.preview_message(*message) if message else None

    def _read_messages(
        self, parser: MessageParser, token: int, ending: FinishReason | None
    ) -> tuple[str, str, list[Call]]:
        thought, text, calls = parser.feed(token, "" if token in self._ends else without_marks(self._decode(token)))
        last_thought, last_text, last_calls = parser.flush(is_cut=ending == "length") if ending else ("", "", [])
        return thought + last_thought, text + last_text, calls + last_calls

    def _split(self, token: int, is_last: bool) -> tuple[str, str]:
        thought = text = ""
        if token not in self._ends:
            decoded = without_marks(self._decode(token))
            is_padding = self._constraint is not None and self._constraint.is_padding
            thought, text = self._reasoning.split(token, "" if is_padding else decoded)
        last_thought, last_text = self._reasoning.flush() if is_last else ("", "")
        return thought + last_thought, text + last_text

    def _find_calls(
        self, token: int, thought: str, text: str, ending: FinishReason | None
    ) -> tuple[str, str, list[Call]]:
        assert self._calls
        assert self._reasoning_calls
        is_reasoning = self._reasoning.is_open
        calls = list[Call]()
        if is_reasoning or thought:
            thought = self._reasoning_calls.feed(token, thought)
        if not is_reasoning:
            text, calls = self._calls.feed(token, text)
        if ending:
            last_text, last_calls = self._calls.flush(is_cut=ending == "length")
            text = text + last_text
            calls = calls + last_calls
        self._has_answered |= bool(text.strip() or calls)
        are_allowed = self._constraint is None or self._constraint.allows_calls_in_reasoning
        if ending == "stop" and not self._has_answered and are_allowed:
            # A grammar may have let the turn end only because of these calls.
            last_thought, calls = self._reasoning_calls.as_calls(may_be_drafts=self._constraint is None)
            thought += last_thought
        elif ending or self._has_answered:
            thought += self._reasoning_calls.as_reasoning()
        return thought, text, calls

    def _piece(
        self, text: str, thought: str, calls: list[Call], deltas: list[CallDelta], ending: FinishReason | None
    ) -> FullPiece:
        report = self._report
        tokens = tuple(self._tokens)
        logprobs = tuple(self._logprobs)
        report.text, report.reasoning, report.finish_reason = report.text + text, report.reasoning + thought, ending
        self._tokens = []
        self._logprobs = []
        return FullPiece(text, tokens, ending, thought, tuple(calls), logprobs, self._stops.found, tuple(deltas))
