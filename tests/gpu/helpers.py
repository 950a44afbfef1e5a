import numpy as np

import colibri_client
from colibri_client.gpu.trials import RandomWeights, Trial
from colibri_kernels.quant.encodings import ENCODINGS
from tests.kernels.helpers import encode
from tests.support.sandbox import wait_until
from tests.support.worker import TOKENS

LIBRARIES = [
    "core",
    "recurrent",
    "sparse",
    "compressed",
    "streams",
    "block_residuals",
    "clipping",
    *dict.fromkeys(encoding.kernels for encoding in ENCODINGS.values()),
]
# Sixteen experts of 1.1 MB in int4: one to a slab.
LARGE = {"hidden_size": 256, "intermediate_size": 2560}


def random_weights(pool, encoding="f32", names=(), seed=0):
    """Encoded as real ones are."""
    return RandomWeights(encoding, names, lambda name, values: np.array(encode(pool, name, values)), seed)


def agree(card, pool, ops, weights, spans, given=(), vocabulary=1):
    """Returns the CPU's results."""
    trial = Trial(ops, weights, spans, vocabulary)
    trial.given |= given
    assert list(trial.differences(card, pool)) == []
    return trial.expected


def gpus_of(model):
    return model._runner.engine.gpus


def logits_of(name, tokens=TOKENS, **options):
    """On the GPU if the daemon has one, which then must have done every pass."""
    with colibri_client.load(name, **options) as model:
        logits = model.logits(tokens)
        assert gpus_of(model) is None or (gpus_of(model) and not model._runner.engine._batches)
        return logits


def restart(sandbox, ram, vram, *flags, env=None):
    sandbox.colibrid("stop")
    return sandbox.colibrid("serve", "--detach", "--no-preload", f"--ram={ram}", f"--vram={vram}", *flags, env=env)


def fill(sandbox, name, count):
    with colibri_client.load(name):
        wait_until(lambda: sandbox.model_status(name)["experts"]["vram"] == count)
