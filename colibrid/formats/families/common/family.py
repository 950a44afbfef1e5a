"""The facts that describe a family."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from colibrid.formats.config_values import Config
from colibrid.formats.families.common.gguf_names import OUTER
from colibrid.formats.families.common.options import PLAIN_OPTIONS, Supported
from colibrid.formats.families.common.state import LayerState
from colibrid.formats.gguf_keys import Keys
from colibrid.ipc.protocol import TowerKind

Shapes = Mapping[str, tuple[int, ...]]

_SINGLE_EXPERT = re.compile(r"ffn_(gate|up|down)\.(\d{1,9})\.weight", re.ASCII)


class Architecture(NamedTuple):
    """How llama.cpp writes a family. The tables map its names for tensors to a checkpoint's."""

    name: str  # `general.architecture`. A dense family and an MoE one may share it
    config: Callable[[Keys, Shapes], Config]  # the family's own part of config.json, from keys and tensors
    layer: Mapping[str, str]  # what follows a layer's number
    outer: Mapping[str, str] = OUTER
    other_names: tuple[str, ...] = ()  # that forks gave it before llama.cpp had it
    may_split_experts: bool = False  # the first Mixtral files have a tensor for each matrix of each expert
    has_sliding_window: bool = False
    has_clamp: bool = False  # of its SwiGLU, which its keys state
    has_gated_attention: bool = False  # so that there are twice as many rows of queries
    # Tensors that may have lost an axis of length 1, or gained a first: the lost one, and a checkpoint's count of axes.
    dropped_axes: Mapping[str, tuple[int, int]] = {}
    reordered_columns: tuple[str, ...] = ()  # the ends of our names for matrices whose columns are in another order

    def our_name(self, name: str) -> str | None:
        match = re.fullmatch(r"blk\.(\d{1,9})\.(.+)", name, re.ASCII)
        if not match:
            return self.outer.get(name)
        if self.may_split_experts and (single := _SINGLE_EXPERT.fullmatch(match[2])):
            return f"model.layers.{int(match[1])}.experts.{single[1]}.{int(single[2])}"
        return f"model.layers.{int(match[1])}.{self.layer[match[2]]}" if match[2] in self.layer else None


def every_layer(config: Config, depth: int, origin: object) -> list[int]:
    return list(range(depth))


class Family(NamedTuple):
    gguf: Architecture | None  # None if no GGUF is read as this family
    gguf_family: str = ""  # the one that its GGUFs are then read as, unless that is its text model
    defaults: Mapping[str, object] = {}  # for what the daemon reads of a config
    # Lists the layers that have experts. A dense family has None.
    moe_layers: Callable[[Config, int, object], list[int]] | None = every_layer
    experts_key: str = "num_experts"  # The config's key for a layer's number of experts.
    top_k_key: str = "num_experts_per_tok"
    supported: Supported = PLAIN_OPTIONS  # among the text model's options, and among RoPE's
    supported_outside_rope: Mapping[str, tuple[object, ...]] = {}
    is_multimodal: bool = False  # whether the text model's options lie in `text_config`
    tower: TowerKind | None = None  # the vision tower that it may have
    layer_types: tuple[str, ...] = ("full_attention", "attention")  # the second is an older name
    windows_every_layer: bool = False  # whether a `sliding_window` applies to all layers
    full_attention_interval: int = 0  # without `layer_types`, all but every so many layers have that window
    per_layer_keys: tuple[str, ...] = ()  # what `per_layer_config` may override
    has_rope_by_layer_type: bool = False
    rope_kinds: tuple[str, ...] = ()  # under which names transformers saves its several RoPEs, where a release has one
    more_rope_keys: tuple[str, ...] = ()  # that change nothing for text
    # The size of a sequence's recurrent state. Most families have none.
    recurrent_bytes: Callable[[Config, int, object], int] | None = None
    # In place of that and of the keys of windows: each layer's state, and then that of an MTP layer.
    layer_states: Callable[[Config, object], list[LayerState]] | None = None
    router_suffix: str = ".gate.weight"
    # Experts are stacked in two tensors for each layer, or else have one for each of gate, up and down.
    gate_up: str = "model.layers.{layer}.mlp.experts.gate_up_proj"  # [expert, gate's rows then up's, column]
    down: str = "model.layers.{layer}.mlp.experts.down_proj"  # [expert, row, column]
    single: str | None = "model.layers.{layer}.mlp.experts.{index}.{matrix}.weight"
    matrix_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    has_interleaved_experts: bool = False  # the rows of gate and up alternate
    has_transposed_experts: bool = False  # unquantised stacks are [expert, column, row]
    has_linear_up: bool = True  # no bias or clamp, so that a factor may be moved between up and down
    rename: Callable[[str], str] | None = None  # a tensor, before `aliases` apply
    aliases: Mapping[str, str] = {}  # parts of names that other versions of transformers write, and what we call them
    ignored: tuple[str, ...] = ()  # the beginnings of names that are no part of the text model
    tables: tuple[str, ...] = ()  # the ends of the names of modules whose weights stay on disk
    table_reader: str = ""  # part of the names of the tensors of each layer that reads a table
    integer_tensors: tuple[str, ...] = ()  # the ends of the names of tensors that may hold whole numbers
    is_encoder: bool = False  # its attention is bidirectional, so it embeds or reranks
    may_embed: bool = False  # whether a decoder may be released as an embedding model, with no head and no `model.`
    has_mtp: bool = False  # whether a layer past the last may draft tokens
    # If the head's tensors aren't named as that layer's: how their names begin, and what follows the layer's number.
    mtp_names: Mapping[str, str] = {}
    not_in_mtp: tuple[str, ...] = ()  # parts of the names of tensors that layers have, and the head has not
