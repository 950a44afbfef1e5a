"""What an earlier run has left in the output. Its answers are never removed, and its failures are tried again."""

import msgspec
import xxhash

from colibri_client.batch import results
from colibri_client.batch.input_file import InputFile
from colibri_client.batch.output_file import Output, OutputFile
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import GIB

MAX_RESULT_BYTES = GIB


class EarlierResults:
    """It refuses an output that belongs to other work, and then has changed nothing in it."""

    def __init__(self, output: Output, requests: InputFile, settings: str) -> None:
        self.answered: set[str] = set()  # custom_ids
        self._output = output
        self._requests = requests
        self._settings = settings
        self._failures: dict[int, int] = {}  # by the hash of its text, the number of its line
        self._stale: set[int] = set()  # the numbers of lines that no longer hold
        if isinstance(output, OutputFile):
            self._read(output)

    def _read(self, output: OutputFile) -> None:
        text = b"\n"
        for number, text in enumerate(output.lines(MAX_RESULT_BYTES), 1):
            if text.isspace():
                continue
            origin = f"line {number} of {output.name}"
            try:
                result = msgspec.json.decode(text, type=results.StoredResult)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                if not self._is_cut_short(text):
                    raise ColibriError(f"{origin} is not a result of this command. Choose another --output") from None
                output.cut_last(len(text))
                return
            settings, request = result.digests(origin)
            if result.error:
                self._stale.add(number)
                self._failures[xxhash.xxh3_64_intdigest(text.rstrip())] = number
            else:
                self._add_answer(result.custom_id or "", settings, request, origin)
        if not text.endswith(b"\n"):
            output.write(b"\n")

    def _is_cut_short(self, text: bytes) -> bool:
        """Whether this is a last line that a run of ours didn't finish writing."""
        is_ours = bool(self.answered or self._failures) or results.START.startswith(text[: len(results.START)])
        return is_ours and not text.endswith(b"\n") and len(text) < MAX_RESULT_BYTES

    def _add_answer(self, custom_id: str, settings: str, request: str, origin: str) -> None:
        line = self._requests.by_id.get(custom_id)
        answers = f"{origin} answers {custom_id!r:.100}"
        if not line:
            raise ColibriError(f"{answers}, which is not in {self._requests.name}. Choose another --output")
        if request != line.digest:
            raise ColibriError(
                f"{answers}, whose request in line {line.number} of {self._requests.name} has changed since. "
                "Delete that answer to get a new one, or choose another --output"
            )
        if settings != self._settings:
            raise ColibriError(
                f"{answers} with another model, other flags or other stored defaults. "
                "Resume with the same ones, or choose another --output"
            )
        self.answered.add(custom_id)

    def keep(self, failure: bytes) -> bool:
        """If the output has this very failure, keep it there and return True."""
        number = self._failures.get(xxhash.xxh3_64_intdigest(failure.rstrip()))
        if number:
            self._stale.discard(number)
        return number is not None

    def remove_other_failures(self) -> None:
        """Call this before any line is answered, so that none ever has both an answer and a failure."""
        if self._stale and isinstance(self._output, OutputFile):
            self._output.remove_lines(self._stale)
