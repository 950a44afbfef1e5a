"""How each family's checkpoints name their experts. The client has the maths."""

from typing import NamedTuple

import msgspec

from colibrid.errors import ColibriError


class Family(NamedTuple):
    expert_count_key: str
    expert_width_key: str
    gate_up: str  # [expert, gate's rows then up's, column]
    down: str  # [expert, row, column]
    router_suffix: str
    aliases: dict[str, str]  # endings that newer versions of transformers write, and what we call them


FAMILIES = {
    "granitemoe": Family(
        expert_count_key="num_local_experts",
        expert_width_key="intermediate_size",
        gate_up="model.layers.{layer}.block_sparse_moe.input_linear.weight",
        down="model.layers.{layer}.block_sparse_moe.output_linear.weight",
        router_suffix=".router.layer.weight",
        aliases={
            ".experts.gate_up_proj": ".input_linear.weight",
            ".experts.down_proj": ".output_linear.weight",
            ".router.weight": ".router.layer.weight",
        },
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
    layers = count_in(config, "num_hidden_layers", MAX_LAYERS, origin)
    experts = count_in(config, FAMILIES[name].expert_count_key, MAX_EXPERTS, origin)
    return Grid(name, range(layers), range(experts), count_in(config, "num_experts_per_tok", MAX_EXPERTS, origin, 2))
