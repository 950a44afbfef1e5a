"""For a family whose tensors don't show the size of a sequence's state: what its config says of each layer."""

from msgspec import Struct

from colibrid.common.errors import ColibriError

MAX_RECURRENT_BYTES = 1 << 29  # Qwen3.5-397B has a third of this.


class LayerState(Struct, frozen=True):
    """Sizes are in values, for all of the layer's passes together."""

    kept: int = 0  # of KV state, for each token
    windowed: int = 0  # the same, but only while the token is within the window
    window: int = 0
    recurrent: int = 0  # for each sequence
    passes: int = 1  # how often a token goes through the layer


def recurrent_bytes_of(values: int, origin: object) -> int:
    if 4 * values > MAX_RECURRENT_BYTES:
        raise ColibriError(
            f"{origin} calls for {4 * values} bytes of recurrent state; the limit is {MAX_RECURRENT_BYTES}"
        )
    return 4 * values
