"""Z.ai's GLM-5."""

from collections.abc import Collection

from colibrid.formats.config_values import Config
from colibrid.formats.families import deepseek_v32
from colibrid.formats.families.common.family import Architecture
from colibrid.formats.gguf_keys import Keys


def _gguf_config(keys: Keys, tensors: Collection[str]) -> Config:
    config = deepseek_v32.indexed_config(keys, tensors)
    if are_full := keys.get("attention.indexer.types", list[bool], []):
        return config | {"indexer_types": ["full" if is_full else "shared" for is_full in are_full]}
    is_glm_5_2 = keys.get("context_length", int) >= 1 << 20  # its first files don't say which layers share
    return config | ({"index_topk_freq": 4, "index_skip_topk_offset": 3} if is_glm_5_2 else {})


FAMILY = deepseek_v32.FAMILY._replace(
    gguf=Architecture("glm-dsa", _gguf_config, deepseek_v32.INDEXED_TENSORS),
    supported={**deepseek_v32.FAMILY.supported, "indexer_rope_interleave": (True,)},
)
