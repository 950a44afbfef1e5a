"""Refusing the options in config.json that would change a model's answers, and that we don't implement."""

from collections.abc import Mapping
from typing import NoReturn

from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import Config, shown
from colibrid.formats.families import FAMILIES
from colibrid.formats.families.common.family import Family
from colibrid.formats.families.common.options import COMMON_OPTIONS, ROPE_KEYS
from colibrid.formats.quantisation_config import check_quantisation


def _without_nulls(config: Config) -> Config:
    return {key: value for key, value in config.items() if value is not None}


def text_config(whole: Config, name: str) -> Config:
    """The text model's options, with the family's defaults. A multimodal model nests them."""
    family = FAMILIES[name]
    nested = whole.get("text_config")
    given = nested if family.is_multimodal and isinstance(nested, dict) else whole
    return {**family.defaults, **_without_nulls(given)}


class _Checker:
    def __init__(self, name: str, origin: object) -> None:
        self._name = name
        self._origin = origin
        self._family: Family = FAMILIES[name]

    def _refuse(self, key: str, value: object) -> NoReturn:
        raise ColibriError(f"{self._origin} sets {key} to {shown(value)}, which is not supported for {self._name}")

    def check_values(self, options: Config, supported: Mapping[str, tuple[object, ...]]) -> None:
        for key, value in _without_nulls(options).items():
            if key in supported and value not in supported[key]:
                self._refuse(key, value)

    def check_layer_types(self, config: Config) -> None:
        kinds = config.get("layer_types", [])
        supported = self._family.layer_types
        if self._family.windows_every_layer and "sliding_window" in config:
            supported = ("sliding_attention",)
        if not isinstance(kinds, list):
            self._refuse("layer_types", kinds)
        for kind in kinds:
            if kind not in supported:
                self._refuse("one of layer_types", kind)

    def check_layer_overrides(self, config: Config) -> None:
        layers = config.get("per_layer_config", {})
        if not isinstance(layers, dict) or not all(isinstance(each, dict) for each in layers.values()):
            self._refuse("per_layer_config", layers)
        for overrides in layers.values():
            for key, value in overrides.items():
                if key not in self._family.per_layer_keys:
                    self._refuse(f"{key:.100} in per_layer_config", value)

    def check_rope(self, config: Config) -> None:
        for key in ("rope_scaling", "rope_parameters"):
            given = config.get(key, {})
            if not isinstance(given, dict):
                self._refuse(key, given)
            by_kind = [given[kind] for kind in self._family.rope_kinds if kind in given]
            for rope in given.values() if self._family.has_rope_by_layer_type else by_kind or [given]:
                if not isinstance(rope, dict):
                    self._refuse(key, given)
                self._check_one_rope(_without_nulls(rope), config)

    def _check_one_rope(self, rope: Config, config: Config) -> None:
        unknown = [key for key in rope if key not in (*ROPE_KEYS, *self._family.more_rope_keys)]
        if unknown:
            raise ColibriError(f"{self._origin} gives RoPE {unknown[0]:.100}, which is not supported")
        self.check_values({"rope_type": rope.get("type")}, self._family.supported)
        self.check_values(rope, self._family.supported)
        # transformers looks for these beside RoPE's own parameters too, and our client does not.
        if any(rope.get(key) in ("yarn", "llama3") for key in ("type", "rope_type")):
            key = "original_max_position_embeddings"
            if key in config and config[key] != rope.get(key, config.get("max_position_embeddings")):
                self._refuse(f"{key}, outside RoPE's parameters,", config[key])
        if self._family.has_rope_by_layer_type and "rope_theta" in config and "rope_theta" not in rope:
            self._refuse("rope_theta, outside RoPE's parameters,", config["rope_theta"])


def check_options(whole: Config, name: str, origin: object) -> None:
    family = FAMILIES[name]
    config = text_config(whole, name)
    checker = _Checker(name, origin)
    check_quantisation(whole.get("quantization_config"), origin)
    check_quantisation(config.get("quantization_config"), origin)
    if family.is_multimodal:
        checker.check_values(whole | {"text_config": None}, COMMON_OPTIONS)
    checker.check_values(config, {**family.supported, **family.supported_outside_rope})
    checker.check_layer_types(config)
    checker.check_layer_overrides(config)
    checker.check_rope(config)
