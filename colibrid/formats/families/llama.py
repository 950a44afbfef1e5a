"""Meta's Llama, and the many dense models that are published as one."""

from collections.abc import Collection

from colibrid.formats.config_values import Config
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_config import dense_config
from colibrid.formats.families.common.gguf_names import ATTENTION, DENSE_MLP, OUTER, ROPE_DIVISORS
from colibrid.formats.families.common.options import PLAIN_OPTIONS
from colibrid.formats.gguf_keys import Keys


def _gguf_config(keys: Keys, tensors: Collection[str]) -> Config:
    return dense_config(keys, tensors) | {"has_interleaved_rows": True}


FAMILY = Family(
    Architecture("llama", _gguf_config, ATTENTION | DENSE_MLP, OUTER | ROPE_DIVISORS),
    moe_layers=None,
    supported={**PLAIN_OPTIONS, "rope_type": ("default", "linear", "llama3", "yarn")},
)
