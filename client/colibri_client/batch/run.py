"""One run of a batch: find what is left to do, check and order it, and answer it."""

from contextlib import closing

from colibri_client.api.errors import api_error_for
from colibri_client.api.generation_request import Defaults
from colibri_client.batch.answering import Answering
from colibri_client.batch.input_file import InputChangedError, InputFile, Line
from colibri_client.batch.ledger import Ledger, Summary
from colibri_client.batch.output_file import Output
from colibri_client.batch.progress import Progress, showing_progress
from colibri_client.batch.results import settings_digest
from colibri_client.batch.resuming import EarlierResults
from colibri_client.batch.tasks import Task, TaskMaker
from colibri_client.engine.runner import Runner
from colibri_client.engine.throughput import ThroughputScheduler


class BatchRun:
    def __init__(self, runner: Runner, defaults: Defaults, requests: InputFile, output: Output) -> None:
        settings = settings_digest(runner.name, runner.defaults, defaults)
        self._earlier = EarlierResults(output, requests, settings)
        resumed = len(self._earlier.answered)
        self.summary = Summary(len(requests.lines), answered=resumed, resumed=resumed)
        self._runner = runner
        self._requests = requests
        self._output = output
        self._ledger = Ledger(output, settings, self.summary)
        self._tasks = TaskMaker(runner, defaults)

    def run(self, parallel: int | None) -> None:
        # Results on the terminal show the progress themselves, and a bar would garble them.
        with (
            closing(ThroughputScheduler(self._runner, parallel)) as scheduler,
            showing_progress(self.summary, is_hidden=self._output.is_terminal) as progress,
        ):
            answering = Answering(scheduler, self._ledger, self._prepare)
            answering.queue.extend(self._check_and_order(progress))
            self._earlier.remove_other_failures()
            self._ledger.flush()
            progress.begin_answering()
            while not answering.is_done:
                answering.step()
                self.summary.forwards = scheduler.passes
                self.summary.most_at_once = scheduler.most_at_once
                progress.show(scheduler.active)

    def _prepare(self, line: Line, earlier: EarlierResults | None = None) -> Task | None:
        try:
            return self._tasks.make(line, self._requests.read(line))
        except (InputChangedError, OSError):
            raise
        except Exception as error:  # whatever it is, this line fails alone
            self._ledger.fail(line, api_error_for(error), earlier)
            return None

    def _check_and_order(self, progress: Progress) -> list[Line]:
        """Prepare every line once and keep only its key, so that bad ones are known now and not in the morning."""
        keyed = []
        for line in self._requests.lines:
            if line.custom_id not in self._earlier.answered:
                if task := self._prepare(line, self._earlier):
                    keyed.append((task.prefix_key, line))
                progress.checked_one()
        return [line for _, line in sorted(keyed)]
