"""What the daemon reads of config.json: which experts a model has, and whether we implement its options."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from colibrid.errors import ColibriError
from colibrid.formats.families import FAMILIES

MAX_LAYERS, MAX_EXPERTS, MAX_WIDTH = 1024, 4096, 1 << 24

_ROPE_KEYS = (
    *("type", "rope_type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
)

Config = dict[str, object]


class Grid(NamedTuple):
    family: str
    depth: int  # layers of any kind. An MTP layer has this for its number
    layers: list[int]  # those with experts
    experts: range
    top_k: int


def _shown(value: object) -> str:
    return msgspec.json.encode(value).decode()[:100]


def text_config(config: Config) -> Config:
    """A multimodal model nests its text model's config."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def count_in(config: Config, key: str, limit: int, origin: object, least: int = 1) -> int:
    value = config.get(key)
    if type(value) is not int or not least <= value <= limit:
        raise ColibriError(f"{origin}: {key} must be a whole number from {least} to {limit}, not {_shown(value)}")
    return value


def _options(config: Config, origin: object) -> Iterator[tuple[str, object]]:
    """RoPE's are nested once, or twice where each type of layer has its own."""
    yield from config.items()
    outer = [each for key in ("rope_scaling", "rope_parameters") if isinstance(each := config.get(key), dict)]
    for rope in [*outer, *(inner for each in outer for inner in each.values() if isinstance(inner, dict))]:
        if unknown := [key for key, x in rope.items() if key not in _ROPE_KEYS and not isinstance(x, dict | None)]:
            raise ColibriError(f"{origin} gives RoPE {unknown[0]:.100}, which is not supported")
        yield from (("rope_type" if key == "type" else key, value) for key, value in rope.items())


def _sparse_layers(config: Config, family: str, depth: int, origin: object) -> list[int]:
    if family == "glm_moe_dsa" and (kinds := config.get("mlp_layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != depth or any(x not in ("dense", "sparse") for x in kinds):
            raise ColibriError(f'{origin}: mlp_layer_types must say "dense" or "sparse" for each of {depth} layers')
        return [layer for layer, kind in enumerate(kinds) if kind == "sparse"]
    if family == "qwen3_moe":
        step = count_in({"decoder_sparse_step": 1} | config, "decoder_sparse_step", MAX_LAYERS, origin)
        if not isinstance(dense := config.get("mlp_only_layers", []), list):
            raise ColibriError(f"{origin}: mlp_only_layers must be a list, not {_shown(dense)}")
        return [layer for layer in range(step - 1, depth, step) if layer not in dense]
    if "first_k_dense_replace" in FAMILIES[family].defaults:
        return list(range(count_in(config, "first_k_dense_replace", MAX_LAYERS, origin, least=0), depth))
    return list(range(depth))


def grid_of(whole: Config, origin: object) -> Grid:
    name = whole.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        listed = ", ".join(FAMILIES)
        raise ColibriError(f"{origin}: model_type {_shown(name)} is not supported. Supported families: {listed}")
    family = FAMILIES[name]
    config = {**family.defaults, **{key: value for key, value in text_config(whole).items() if value is not None}}
    for key, value in _options(config, origin):
        if key in family.supported and value is not None and value not in family.supported[key]:
            raise ColibriError(f"{origin} sets {key} to {_shown(value)}, which is not supported for {name}")
    if isinstance(packing := whole.get("quantization_config"), dict) and packing.get("quant_method") != "fp8":
        raise ColibriError(
            f"{origin} is of a model quantised with {_shown(packing.get('quant_method'))}, which is not supported. "
            "Use its BF16 or FP8 checkpoint"
        )
    # Families, and versions of transformers, differ in what they call these.
    usual = "n_routed_experts" if family.has_mtp else "num_experts"
    experts_key = next((key for key in ("num_local_experts", "num_experts") if key in config), usual)
    top_k_key = "num_experts_per_tok" if "num_experts_per_tok" in family.defaults else "top_k_experts"
    depth = count_in(config, "num_hidden_layers", MAX_LAYERS, origin)
    if not (layers := _sparse_layers(config, name, depth, origin)):
        raise ColibriError(f"{origin} has no layer with experts. Only Mixture-of-Experts models are supported")
    experts = count_in(config, experts_key, MAX_EXPERTS, origin)
    return Grid(name, depth, layers, range(experts), count_in(config, top_k_key, experts, origin))
