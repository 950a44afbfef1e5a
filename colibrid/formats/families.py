"""How each family's checkpoints name their experts. The client has the maths."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from colibrid.errors import ColibriError


class Family(NamedTuple):
    expert_width_key: str
    top_k: int  # where the config doesn't say
    router_suffix: str
    # Experts are stacked in two tensors for each layer, or else have one for each of gate, up and down.
    gate_up: str = "model.layers.{layer}.mlp.experts.gate_up_proj"  # [expert, gate's rows then up's, column]
    down: str = "model.layers.{layer}.mlp.experts.down_proj"  # [expert, row, column]
    single: str | None = "model.layers.{layer}.mlp.experts.{index}.{matrix}.weight"
    matrix_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    aliases: Mapping[str, str] = {}  # endings that newer versions of transformers write, and what we call them
    unsupported: Mapping[str, object] = {}  # options, each with the one value that it may have beside null


FAMILIES = {
    "granitemoe": Family(
        expert_width_key="intermediate_size",
        top_k=2,
        router_suffix=".router.layer.weight",
        gate_up="model.layers.{layer}.block_sparse_moe.input_linear.weight",
        down="model.layers.{layer}.block_sparse_moe.output_linear.weight",
        single=None,
        aliases={
            ".experts.gate_up_proj": ".input_linear.weight",
            ".experts.down_proj": ".output_linear.weight",
            ".router.weight": ".router.layer.weight",
        },
    ),
    "mixtral": Family(
        expert_width_key="intermediate_size",
        top_k=2,
        router_suffix=".gate.weight",
        single="model.layers.{layer}.block_sparse_moe.experts.{index}.{matrix}.weight",
        matrix_names=("w1", "w3", "w2"),
        aliases={".mlp.gate.weight": ".block_sparse_moe.gate.weight"},
        unsupported={"sliding_window": None},
    ),
    "olmoe": Family(
        expert_width_key="intermediate_size",
        top_k=8,
        router_suffix=".gate.weight",
        unsupported={"clip_qkv": None, "sliding_window": None},
    ),
    "qwen3_moe": Family(
        expert_width_key="moe_intermediate_size",
        top_k=8,
        router_suffix=".gate.weight",
        unsupported={"use_sliding_window": False, "mlp_only_layers": [], "decoder_sparse_step": 1},
    ),
}

MAX_LAYERS, MAX_EXPERTS = 1024, 4096


class Grid(NamedTuple):
    """The experts that a config promises."""

    family: str
    layers: range
    experts: range
    top_k: int


def count_in(config: dict[str, object], key: str, limit: int, origin: object, default: int | None = None) -> int:
    value = config.get(key, default)
    if type(value) is not int or not 0 < value <= limit:
        raise ColibriError(f"{origin}: {key} must be a whole number from 1 to {limit}, not {value!r}")
    return value


def grid_of(config: dict[str, object], origin: object) -> Grid:
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        given = msgspec.json.encode(name).decode()[:100]
        raise ColibriError(f"{origin}: model_type {given} is not supported. Supported families: {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    for key, allowed in family.unsupported.items():
        if config.get(key) not in (None, allowed):
            raise ColibriError(f"{origin} sets {key}, which is not supported")
    layers = count_in(config, "num_hidden_layers", MAX_LAYERS, origin)
    experts = count_in(
        config, "num_local_experts" if config.get("num_local_experts") else "num_experts", MAX_EXPERTS, origin
    )
    return Grid(
        name, range(layers), range(experts), count_in(config, "num_experts_per_tok", MAX_EXPERTS, origin, family.top_k)
    )
