"""What the daemon reads of config.json to know how much memory a sequence takes. The client lays the state out."""

from msgspec import Struct

from colibrid.formats.config_values import Config
from colibrid.formats.families.common.family import Family
from colibrid.formats.families.common.state import LayerState, recurrent_bytes_of


class StateLayout(Struct, frozen=True):
    recurrent_bytes: int = 0
    window: int = 0  # in tokens
    windowed_layers: tuple[int, ...] = ()
    has_one_layer: bool = False  # an encoder's layers take turns in the same memory
    layers: tuple[LayerState, ...] = ()  # if the family lists them. Otherwise the tensors show the size of KV state

    def passes_of(self, layer: int) -> int:
        return self.layers[layer].passes if layer < len(self.layers) else 1


def _windowed_layers(family: Family, config: Config, depth: int) -> tuple[int, ...]:
    if family.windows_every_layer:
        return tuple(range(depth))
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and kinds:
        return tuple(layer for layer, kind in enumerate(kinds) if kind == "sliding_attention")
    interval = family.full_attention_interval
    return tuple(layer for layer in range(depth) if interval and (layer + 1) % interval)


def state_layout_of(family: Family, config: Config, depth: int, origin: object) -> StateLayout:
    if family.is_encoder:
        return StateLayout(has_one_layer=True)
    if family.layer_states:
        states = tuple(family.layer_states(config, origin))
        nbytes = recurrent_bytes_of(sum(each.recurrent for each in states), origin)
        return StateLayout(nbytes, max(each.window for each in states), layers=states)
    recurrent_bytes = family.recurrent_bytes(config, depth, origin) if family.recurrent_bytes else 0
    window = config.get("sliding_window")
    if not isinstance(window, int) or not 0 < window <= 1 << 31:  # the client refuses a bad one
        return StateLayout(recurrent_bytes)
    layers = _windowed_layers(family, config, depth)
    return StateLayout(recurrent_bytes, window if layers else 0, layers)
