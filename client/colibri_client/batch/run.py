"""One run of a batch: find what is left to do, check and order it, and answer it."""

from contextlib import closing
from typing import Any

from colibri_client.api.generation_request import Defaults
from colibri_client.batch.answering import Answering
from colibri_client.batch.embedding import Embedding
from colibri_client.batch.generating import Generating
from colibri_client.batch.input_file import InputFile, Line
from colibri_client.batch.ledger import Ledger, Summary
from colibri_client.batch.output_file import Output
from colibri_client.batch.progress import Progress, showing_progress
from colibri_client.batch.results import settings_digest
from colibri_client.batch.resuming import EarlierResults
from colibri_client.engine.runner import Runner


class BatchRun:
    def __init__(
        self, runner: Runner, requests: InputFile, output: Output, defaults: Defaults, parallel: int | None
    ) -> None:
        settings = settings_digest(runner.name, runner.defaults, defaults)
        self._earlier = EarlierResults(output, requests, settings)
        resumed = len(self._earlier.answered)
        self.summary = Summary(len(requests.lines), answered=resumed, resumed=resumed)
        self._lines = requests.lines
        self._output = output
        self._ledger = Ledger(output, settings, self.summary)
        self._answering: Answering[Any]
        if runner.task == "generation":
            self._answering = Generating(runner, requests, self._ledger, defaults, parallel)
        else:
            self._answering = Embedding(runner, requests, self._ledger, parallel)

    def run(self) -> None:
        # Results on the terminal show the progress themselves, and a bar would garble them.
        with (
            closing(self._answering) as answering,
            showing_progress(self.summary, self._output.is_terminal) as progress,
        ):
            answering.queue.extend(self._check_and_order(progress))
            self._earlier.remove_other_failures()
            self._ledger.flush()
            progress.begin_answering()
            while self.summary.left:
                answering.step()
                progress.show(answering.active)

    def _check_and_order(self, progress: Progress) -> list[Line]:
        """Prepare every line once and keep only its key, so that bad ones are known now and not in the morning."""
        keyed = []
        for line in self._lines:
            if line.custom_id not in self._earlier.answered:
                if prepared := self._answering.prepare(line, self._earlier):
                    keyed.append((self._answering.sort_key(prepared), line))
                progress.checked_one()
        return [line for _, line in sorted(keyed)]
