"""Before a client trusts a card, it checks every kernel that its model needs against the CPU, on small random layers.

A check that has passed is noted beside the compiled kernels, and runs again only with another card, driver or build.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress

import xxhash

from colibri_client.gpu import trial_models
from colibri_client.gpu.card import Card
from colibri_client.gpu.trials import Trial
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cuda.library import library_path
from colibri_kernels.ops.block_residuals import AttendToBlocks
from colibri_kernels.ops.compressed import AppendCompressed, AttendCompressed
from colibri_kernels.ops.recurrent import Convolve
from colibri_kernels.ops.sparse import AppendRows
from colibri_kernels.ops.streams import GateStreams, NormStreams
from colibri_kernels.quant.encodings import encoding_named
from colibrid.common.errors import GpuError
from colibrid.gpu.driver import driver_version

# The ops for which each of the optional models is checked.
_OPTIONAL_TRIALS: dict[str, tuple[Callable[[str], Iterator[Trial]], set[type]]] = {
    "hybrid layers": (trial_models.hybrid_trials, {Convolve, NormStreams, AppendRows}),
    "compressed layers": (trial_models.compressed_trials, {AppendCompressed, AttendCompressed, GateStreams}),
    "looped layers": (trial_models.looped_trials, {AttendToBlocks}),
}


def require_agreement(card: Card, pool: Pool, encodings: set[str], kv_encoding: str, op_types: set[type]) -> None:
    checks = {f"core with {kv_encoding}": trial_models.core_trials(kv_encoding)}
    for name, (trials_of, checked) in _OPTIONAL_TRIALS.items():
        if op_types & checked:
            checks[f"{name} with {kv_encoding}"] = trials_of(kv_encoding)
    checks |= {encoding_named(name).kernels: trial_models.encoding_trials(name) for name in sorted(encodings)}
    build = library_path("core")
    driver = driver_version()
    for name, trials in checks.items():
        key = xxhash.xxh3_128_hexdigest(f"{name} {build.name} {driver}".encode() + card.gpu.uuid)
        note = build.with_name(f"checked-{key}")
        if not note.exists():
            for trial in trials:
                if differences := list(trial.differences(card, pool)):
                    raise GpuError(f"{card.gpu.name} and the CPU disagree, in the check of {name}, on {differences[0]}")
            with suppress(OSError):  # then the next client checks again
                note.touch()
