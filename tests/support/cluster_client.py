"""`cluster_client OUT.npz MODEL...`: saves each model's logits on the cluster, and prints how many stages it had."""

import sys

import numpy as np

import colibri_client
from tests.support.tiny import TOKENS

if __name__ == "__main__":
    logits = []
    for model in sys.argv[2:]:
        with colibri_client.load(model, cluster=True, prefill_chunk=130) as loaded:
            logits.append(loaded.logits(TOKENS))
            print(loaded._runner.engine.stages)
    np.savez(sys.argv[1], *logits)
