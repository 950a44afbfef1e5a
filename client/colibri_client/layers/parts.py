"""What a family is built from."""

from typing import NamedTuple

from colibri_client.experts import Experts
from colibri_client.kv import BlockLayout
from colibri_client.weights import Weights


class Parts(NamedTuple):
    weights: Weights
    experts: Experts
    kv: BlockLayout
