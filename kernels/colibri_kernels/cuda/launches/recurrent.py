"""The launches of gated DeltaNets and short convolutions."""

from colibri_kernels.common.layout import LANES, PANEL
from colibri_kernels.cuda.abi import Launch
from colibri_kernels.cuda.launches.dense import by_column
from colibri_kernels.cuda.launches.products import optional_rows, rows_of
from colibri_kernels.cuda.workspace import Workspace
from colibri_kernels.ops import recurrent

_LIBRARY = "recurrent"


def state_of(space: Workspace, offset: int) -> tuple[int, int, int]:
    return space.state_addresses, space.state_addresses + 8 * space.tokens, offset


def convolve(space: Workspace, op: recurrent.Convolve | recurrent.ShortConvolution) -> list[Launch]:
    is_silu = isinstance(op, recurrent.Convolve)
    token_taps = None if isinstance(op, recurrent.Convolve) else op.token_taps
    taps = (space.constant(op.taps), op.taps.shape[1] // LANES - 1, optional_rows(space, token_taps).address)
    arguments = (*rows_of(space, op.x), space.tokens, *taps, int(is_silu), *state_of(space, op.state_offset))
    return [by_column("convolve", space.tokens, op.out.width, *arguments, *rows_of(space, op.out), library=_LIBRARY)]


def channel_decays(space: Workspace, op: recurrent.ChannelDecays) -> list[Launch]:
    gates = (space.constant(op.rates), space.constant(op.biases), op.bound, int(op.bound != 0))
    return [by_column("channel_decays", space.tokens, op.x.width, *rows_of(space, op.x), *gates, library=_LIBRARY)]


def delta_gates(space: Workspace, op: recurrent.DeltaGates) -> list[Launch]:
    arguments = (*rows_of(space, op.x), space.constant(op.rates), space.constant(op.biases), len(op.rates))
    return [by_column("delta_gates", space.tokens, len(op.rates), *arguments, library=_LIBRARY)]


def delta_rule(space: Workspace, op: recurrent.DeltaRule) -> list[Launch]:
    heads = op.heads
    arguments = (
        *(*rows_of(space, op.qkv), space.tokens, *rows_of(space, op.gates), *optional_rows(space, op.decays)),
        *(space.constant(op.key_heads), heads.key_width, heads.key_dim, heads.value_dim),
        *(*state_of(space, op.state_offset), *rows_of(space, op.out)),
    )
    return [Launch("delta_rule", (heads.strips, 1, 1), PANEL, arguments, _LIBRARY)]
