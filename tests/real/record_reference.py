"""`make reference`: record the tiny models' logits, so that `make test` needs no PyTorch."""

import tempfile
from pathlib import Path

import numpy as np

from tests.real.reference import reference_logits
from tests.support import tiny

with tempfile.TemporaryDirectory() as scratch:
    folders = {name: tiny.write_model(Path(scratch, name), **options) for name, options in tiny.REFERENCES.items()}
    logits = {name: reference_logits(folder, tiny.TOKENS)[tiny.RECORDED_POSITIONS] for name, folder in folders.items()}
np.savez(tiny.RECORDED_LOGITS, **logits)
