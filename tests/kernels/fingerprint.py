"""Print a digest of each kernel's results, from whichever back end COLIBRI_SIMD names."""

import hashlib
import json
import os
import subprocess
import sys

import numpy as np

import colibri_client
from colibri_kernels.common.layout import activation_width, zeros
from colibri_kernels.cpu import steps
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cpu.steps.encoder import gelu
from colibri_kernels.quant.encodings import ENCODINGS
from tests.kernels.helpers import encode, fitted, multiply, run
from tests.support import tiny
from tests.support.sandbox import ROOT


def add_models(sandbox, folder):
    """Return the names of tiny models that use most kernels between them."""
    sandbox.colibrid("add", tiny.write_model(folder / "odd", **tiny.REFERENCES["odd-f16"]))
    sandbox.colibrid("pull", tiny.write_model(folder / "quantised"))
    sandbox.colibrid("add", tiny.write_model(folder / "normed", **tiny.REFERENCES["olmoe"]))
    families = ("glm-odd", "gemma4", "qwen35", "gpt-oss", "deepseek-v4", "glm5-next", "inkling")
    for name in families:
        sandbox.colibrid("pull", tiny.write_model(folder / name, **tiny.REFERENCES[name]))
    return ["odd", "quantised", "normed", *families]


def of(backend, models):
    command = [sys.executable, "-m", __name__, *models]
    return json.loads(subprocess.check_output(command, env=os.environ | {"COLIBRI_SIMD": backend.name}, cwd=ROOT))


def results(pool, models):
    random = np.random.default_rng(0)
    for encoding in ENCODINGS:
        shape = fitted(encoding, (700, 77))
        # Rows from float16's subnormals up, so that scales take every path of its conversion.
        stored = encode(pool, encoding, random.standard_normal(shape) * np.geomspace(1e-8, 1e4, 700)[:, None])
        yield f"stored {encoding}", stored
        yield f"product {encoding}", multiply(pool, encoding, stored, shape, random.standard_normal((23, shape[1])))
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[~np.isnan(halves)]
    widened = zeros((1, 1 << 16))
    run(pool, steps.embed, steps.Matrix("f16", halves.ctypes.data, 1, len(halves)), np.array([0]), 1.0, widened)
    yield "every float16", widened
    finite = np.nan_to_num(widened, posinf=0, neginf=0)
    run(pool, gelu, finite, 1 << 16, activated := zeros((1, activation_width(1 << 16))))
    yield "its GELU", activated
    for name in models:
        with colibri_client.load(name) as model:
            yield name, model.logits(tiny.TOKENS)


if __name__ == "__main__":
    with Pool(2) as pool:
        print(json.dumps({name: hashlib.sha256(x.tobytes()).hexdigest() for name, x in results(pool, sys.argv[1:])}))
