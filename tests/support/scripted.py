"""The real `colibri-client`, whose sampler follows a file of tokens: `scripted SCRIPT.json serve ...`.

The file is read as each answer begins. Past its end, and where a grammar forbids its token, the model chooses.
While SCRIPT.pause holds a number, an answer waits after that many tokens.
"""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from colibri_client.generation import sampling


def _wait_while_paused(path, sampled):
    with suppress(FileNotFoundError):
        while sampled >= int(path.with_suffix(".pause").read_text() or 0):
            time.sleep(0.01)


def install(path):
    real_sample, latest = sampling.sample, {}

    def sample(logits, options, position):
        if latest.get("options") is not options:
            script = dict(enumerate(json.loads(path.read_text()), position))
            latest.update(options=options, script=script, start=position)
        _wait_while_paused(path, position - latest["start"])
        token = latest["script"].get(position)
        return token if token is not None and np.isfinite(logits[token]) else real_sample(logits, options, position)

    sampling.sample = sample


if __name__ == "__main__":
    from colibri_client.cli.main import main

    install(Path(sys.argv[1]))
    main(sys.argv[2:])
