"""Mistral's Mixtral. Its GGUFs are `llama` files with experts."""

from collections.abc import Collection

from colibrid.formats.config_values import Config
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.common.gguf_config import softmax_config
from colibrid.formats.families.common.gguf_names import ATTENTION, MOE, weights
from colibrid.formats.families.common.options import WINDOWED_OPTIONS
from colibrid.formats.gguf_keys import Keys


def _gguf_config(keys: Keys, tensors: Collection[str]) -> Config:
    return softmax_config(keys, tensors) | {"has_interleaved_rows": True}


FAMILY = Family(
    Architecture(
        "llama", _gguf_config, ATTENTION | MOE | weights(ffn_gate_inp="block_sparse_moe.gate"), may_split_experts=True
    ),
    defaults={"num_experts_per_tok": 2},
    supported=WINDOWED_OPTIONS,
    windows_every_layer=True,
    single="model.layers.{layer}.block_sparse_moe.experts.{index}.{matrix}.weight",
    matrix_names=("w1", "w3", "w2"),
    aliases={".mlp.gate.weight": ".block_sparse_moe.gate.weight"},
)
