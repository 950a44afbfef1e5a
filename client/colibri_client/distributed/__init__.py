"""Running a model on several machines, as a pipeline of stages.

The caller keeps the embeddings, the head and any MTP layer, so only residuals cross the network, and no logits.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from colibri_client.engine.runner import Runner


def runner_class(cluster: bool) -> "type[Runner]":
    """It imports no more than is needed, so that a command starts soon."""
    if cluster:
        from colibri_client.distributed.runner import ClusterRunner

        return ClusterRunner
    from colibri_client.engine.runner import Runner

    return Runner
