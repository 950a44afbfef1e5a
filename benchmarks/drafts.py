"""Look-up drafts on Granite: what they gain where an answer repeats its prompt, and what they cost where it doesn't."""

import inspect
import textwrap
from collections import defaultdict
from contextlib import closing
from statistics import median

import click
import numpy as np

from benchmarks.setting import Setting, spread, verdict
from colibri_client.engine.runner import Runner
from colibri_client.generation.report import Report
from colibrid.formats.converted import read_converted

ROUNDS, SPEED_TARGET, BYTES_TARGET = 7, 1.3, 1.05
REPEATING = (
    f"Rename the variable `margin` to `indent`, and show the whole function.\n\n{inspect.getsource(textwrap.dedent)}"
)
PROSE = "Tell me a long story about a clockmaker who loses a day."


def _answer(runner: Runner, prompt: str, draft: str | int) -> tuple[Report, Report]:
    """The report after the first token, and at the end."""
    tokens = runner.template.encode([{"role": "system", "content": "Be helpful."}, {"role": "user", "content": prompt}])
    pieces = runner.generate(tokens, {"max_tokens": 256, "seed": 1, "draft": draft}, report := Report())
    next(pieces)
    first = Report(forwards=report.forwards, expert_hits=report.expert_hits, expert_misses=report.expert_misses)
    list(pieces)
    return first, report


def run(setting: Setting) -> bool:
    manifest = read_converted(setting.granite)
    dense_bytes = sum(tensor.nbytes for tensor in manifest.dense.values())
    expert_bytes = sum(tensor.nbytes for tensor in manifest.experts[0].matrices.values())
    speeds, weight_bytes = defaultdict(list), defaultdict(list)
    with closing(Runner("granite", None, None, setting.threads, None)) as runner:
        for prompt in (REPEATING, PROSE):
            expected = _answer(runner, prompt, 0)[1].token_ids
            for round_ in range(setting.rounds or ROUNDS):
                for draft in (0, "auto")[:: -1 if round_ % 2 else 1]:
                    first, last = _answer(runner, prompt, draft)
                    if last.token_ids != expected:
                        raise click.ClickException("drafts changed the answer")
                    experts = last.expert_hits + last.expert_misses - first.expert_hits - first.expert_misses
                    weight_bytes[prompt, draft].append(
                        (last.forwards - first.forwards) * dense_bytes + experts * expert_bytes
                    )
                    speeds[prompt, draft].append(last.decoded_tokens / last.decode_seconds)
    gains = np.divide(speeds[REPEATING, "auto"], speeds[REPEATING, 0])
    costs = np.divide(weight_bytes[PROSE, "auto"], weight_bytes[PROSE, 0])
    results = [median(gains) >= SPEED_TARGET, median(costs) <= BYTES_TARGET]
    print(f"editing code: speed {spread(gains)} of that with no drafts, target {SPEED_TARGET} {verdict(results[0])}")
    print(f"prose: weight bytes {spread(costs)} of those with no drafts, target {BYTES_TARGET} {verdict(results[1])}")
    return all(results)
