"""`make reference`: record the tiny models' logits and embeddings, so that `make test` needs no PyTorch."""

import tempfile
from pathlib import Path

import numpy as np

from tests.real.reference import reference_embeddings, reference_image_logits, reference_logits, reference_scores
from tests.support import encoders, tiny, towers

with tempfile.TemporaryDirectory() as scratch:
    folders = {name: tiny.write_model(Path(scratch, name), **options) for name, options in tiny.REFERENCES.items()}
    logits = {name: reference_logits(folder, tiny.TOKENS)[tiny.RECORDED_POSITIONS] for name, folder in folders.items()}
    pooled = {
        name: reference_embeddings(write(Path(scratch, "embedders", name)), encoders.TEXTS)
        for name, write in encoders.EMBEDDERS.items()
    }
    for name, write in encoders.RERANKERS.items():
        pooled[name] = reference_scores(write(Path(scratch, "rerankers", name)), encoders.QUERY, encoders.TEXTS)
    seen = {
        name: reference_image_logits(towers.write_model(Path(scratch, "towers", name), name)) for name in towers.MODELS
    }
np.savez(towers.RECORDED, **{name: logits[towers.RECORDED_POSITIONS] for name, logits in seen.items()})
np.savez(tiny.RECORDED_LOGITS, **logits)
np.savez(encoders.RECORDED, **pooled)
