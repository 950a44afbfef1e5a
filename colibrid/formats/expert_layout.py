"""The expert layout: what the daemon reads of config.json to know which experts a model has."""

from typing import NamedTuple

from colibrid.common.errors import ColibriError
from colibrid.formats.families import FAMILIES
from colibrid.formats.options import check_options, shown, text_config

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
MAX_WIDTH = 1 << 24

Config = dict[str, object]


class ExpertLayout(NamedTuple):
    family: str
    depth: int  # the number of layers, dense ones too. It is also the index of an MTP layer
    layers: list[int]  # those with experts
    experts: range
    top_k: int


def count_in(config: Config, key: str, limit: int, origin: object, least: int = 1) -> int:
    value = config.get(key)
    if type(value) is not int or not least <= value <= limit:
        raise ColibriError(f"{origin}: {key} must be a whole number from {least} to {limit}, not {shown(value)}")
    return value


def _sparse_layers(config: Config, family: str, depth: int, origin: object) -> list[int]:
    if family == "glm_moe_dsa" and (kinds := config.get("mlp_layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != depth or any(x not in ("dense", "sparse") for x in kinds):
            raise ColibriError(f'{origin}: mlp_layer_types must say "dense" or "sparse" for each of {depth} layers')
        return [layer for layer, kind in enumerate(kinds) if kind == "sparse"]
    if family == "qwen3_moe":
        step = count_in({"decoder_sparse_step": 1} | config, "decoder_sparse_step", MAX_LAYERS, origin)
        dense = config.get("mlp_only_layers", [])
        if not isinstance(dense, list):
            raise ColibriError(f"{origin}: mlp_only_layers must be a list, not {shown(dense)}")
        return [layer for layer in range(step - 1, depth, step) if layer not in dense]
    if "first_k_dense_replace" in FAMILIES[family].defaults:
        return list(range(count_in(config, "first_k_dense_replace", MAX_LAYERS, origin, least=0), depth))
    return list(range(depth))


def expert_layout_of(whole: Config, origin: object) -> ExpertLayout:
    name = whole.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        listed = ", ".join(FAMILIES)
        raise ColibriError(f"{origin}: model_type {shown(name)} is not supported. Supported families: {listed}")
    family = FAMILIES[name]
    config = text_config(whole, name)
    check_options(whole, name, origin)
    # Families, and versions of transformers, differ in what they call these.
    usual = "n_routed_experts" if family.has_mtp else "num_experts"
    experts_key = next((key for key in ("num_local_experts", "num_experts") if key in config), usual)
    top_k_key = "num_experts_per_tok" if "num_experts_per_tok" in family.defaults else "top_k_experts"
    depth = count_in(config, "num_hidden_layers", MAX_LAYERS, origin)
    layers = _sparse_layers(config, name, depth, origin)
    if not layers:
        raise ColibriError(f"{origin} has no layer with experts. Only Mixture-of-Experts models are supported")
    experts = count_in(config, experts_key, MAX_EXPERTS, origin)
    return ExpertLayout(name, depth, layers, range(experts), count_in(config, top_k_key, experts, origin))
