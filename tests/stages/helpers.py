from contextlib import closing

import colibri_client
from colibri_client.distributed.runner import ClusterRunner
from tests.support import tiny


def on_cluster(model, chunk=None):
    return closing(ClusterRunner(model, None, None, 1, chunk))


def layers_of(runner):
    return [(member.name, layers.start, layers.stop) for member, layers in runner.engine._pipeline.stages]


def logits_of(model, cluster=False):
    with colibri_client.load(model, cluster=cluster, threads=1, prefill_chunk=130) as loaded:
        return loaded.logits(tiny.TOKENS)
