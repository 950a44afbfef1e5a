"""The expert layout: what the daemon reads of config.json to know which experts a model has."""

from typing import NamedTuple

from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import MAX_EXPERTS, MAX_LAYERS, Config, count_in, shown
from colibrid.formats.families import FAMILIES
from colibrid.formats.options import check_options, text_config
from colibrid.formats.state_layout import StateLayout, state_layout_of


class ExpertLayout(NamedTuple):
    family: str
    depth: int  # the number of layers, dense ones too. It is also the index of an MTP layer
    layers: list[int]  # those with experts
    experts: range
    top_k: int
    state: StateLayout


def expert_layout_of(whole: Config, origin: object) -> ExpertLayout:
    name = whole.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        listed = ", ".join(FAMILIES)
        raise ColibriError(f"{origin}: model_type {shown(name)} is not supported. Supported families: {listed}")
    family = FAMILIES[name]
    config = text_config(whole, name)
    check_options(whole, name, origin)
    depth = count_in(config, "num_hidden_layers", MAX_LAYERS, origin)
    state = state_layout_of(family, config, depth, origin)
    if family.moe_layers is None:
        return ExpertLayout(name, depth, layers=[], experts=range(0), top_k=0, state=state)
    layers = family.moe_layers(config, depth, origin)
    if not layers:
        raise ColibriError(f"{origin} has no layer with experts, which is not supported for {name}")
    # Versions of transformers differ in what they call this.
    experts_key = next((key for key in ("num_local_experts", "num_experts") if key in config), family.experts_key)
    experts = count_in(config, experts_key, MAX_EXPERTS, origin)
    top_k = count_in(config, family.top_k_key, experts, origin)
    return ExpertLayout(name, depth, layers, range(experts), top_k, state)
