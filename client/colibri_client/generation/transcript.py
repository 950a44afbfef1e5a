"""From sampled tokens to pieces: whole characters, reasoning, tool calls and stop strings."""

from colibri_client.generation.messages import Call
from colibri_client.generation.options import Options
from colibri_client.generation.reasoning import ReasoningScanner
from colibri_client.generation.report import FinishReason, FullPiece, Logprobs, Report
from colibri_client.generation.stops import StopScanner
from colibri_client.generation.tokenizer import Tokenizer
from colibri_client.generation.tools.scanner import CallScanner


class Transcript:
    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], options: Options, report: Report, calls: CallScanner | None
    ) -> None:
        self._report, self._calls, self._ignores_ends = report, calls, options.ignore_eos
        self._ends, self._decode = tokenizer.end_tokens, tokenizer.text_stream(options.raw)
        self._reasoning, self._stops = ReasoningScanner(tokenizer, prompt, options.raw), StopScanner(options.stop)
        self._tokens: list[int] = []
        self._logprobs: list[Logprobs] = []

    def add(self, token: int, logprobs: Logprobs | None, ending: FinishReason | None) -> FullPiece | None:
        """`ending` is why no token can follow this one. There is no piece until there is something to show."""
        thought = text = ""
        if token in self._ends and not self._ignores_ends:
            ending = "stop"
        else:
            self._report.token_ids.append(token)
            self._tokens.append(token)
            self._logprobs += [logprobs] if logprobs else []
            if token not in self._ends:
                thought, text = self._reasoning.split(token, self._decode(token))
        calls: list[Call] = []
        if self._calls and not self._reasoning.is_open:
            text, calls = self._calls.feed(token, text)
            text += self._calls.flush(is_cut=ending == "length") if ending else ""
            ending = "stop" if self._calls.is_done else ending
        text = self._stops.feed(text)
        if self._stops.found:
            calls, ending = [], "stop"
        elif ending or calls:
            text += self._stops.flush()
        return self._piece(text, thought, calls, ending) if text or thought or calls or ending else None

    def _piece(self, text: str, thought: str, calls: list[Call], ending: FinishReason | None) -> FullPiece:
        report, tokens, logprobs = self._report, tuple(self._tokens), tuple(self._logprobs)
        report.text, report.reasoning, report.finish_reason = report.text + text, report.reasoning + thought, ending
        self._tokens, self._logprobs = [], []
        return FullPiece(text, tokens, ending, thought, tuple(calls), logprobs, self._stops.found)
