"""The CPU's part in a pass that runs on a GPU: calling the driver, listing the card's experts, and writing KV back.

These are steps of a program, so no Python runs between layers. Experts in VRAM are read as under a seqlock, like
those in RAM.
"""

from colibri_kernels.common.layout import (
    KV_BLOCK,
    PAGE_BYTES,
    PAGE_MASK,
    PENDING,
    RUN_COUNT,
    RUN_GROUP,
    RUN_OFFSET,
    RUN_POSITION_STRIDE,
    RUN_STRIDE,
    RUN_TARGET,
    WORK_FIRST,
    WORK_KIND,
    WORK_SLOT,
    WORK_TOKENS,
    Ints1D,
    Ints2D,
)
from colibri_kernels.cpu.native.language import kernel
from colibri_kernels.cpu.native.memory import (
    address_of,
    atomic_load,
    fence,
    i16s_at,
    i32s_at,
    int_scratch,
    ints_at,
    invoke_for_status,
)


@kernel
def call_driver(
    start: int, stop: int, push: int, pop: int, context: int, function: int, first: int, second: int, status: Ints1D
) -> None:
    """Call a function of the CUDA driver, with its context current. All four are addresses."""
    status[0] = invoke_for_status(push, (context,))
    if status[0] == 0:
        status[0] = invoke_for_status(function, (first, second))
        invoke_for_status(pop, (address_of(int_scratch(1), 0),))


@kernel
def claim_for_gpu(
    start: int,
    stop: int,
    versions: Ints1D,
    vram: int,
    kinds: Ints1D,
    expert_offsets: Ints1D,
    tile_tokens: int,
    claims: Ints1D,
    work: Ints2D,
    is_pending: Ints1D,
    counts: Ints1D,
) -> None:
    """List the work of each pending expert that is in VRAM, and note its version. It then isn't pending."""
    item = 0
    for expert in range(len(versions)):
        version = atomic_load(address_of(versions, expert)) if is_pending[expert] else 0
        claims[expert] = version
        if version != 0:
            is_pending[expert] = 0
            counts[PENDING] -= 1
            first = expert_offsets[expert]
            while first < expert_offsets[expert + 1]:
                work[item, WORK_SLOT] = vram + (version & PAGE_MASK) * PAGE_BYTES
                work[item, WORK_KIND] = kinds[expert]
                work[item, WORK_FIRST] = first
                work[item, WORK_TOKENS] = min(tile_tokens, expert_offsets[expert + 1] - first)
                first += tile_tokens
                item += 1
    for unused in range(item, len(work)):
        work[unused, WORK_TOKENS] = 0


@kernel
def verify_for_gpu(start: int, stop: int, versions: Ints1D, claims: Ints1D, is_pending: Ints1D, counts: Ints1D) -> None:
    """An expert whose version has changed is pending again, and no longer claimed."""
    fence()
    for expert in range(len(versions)):
        if claims[expert] != 0 and atomic_load(address_of(versions, expert)) != claims[expert]:
            claims[expert] = 0
            is_pending[expert] = 1
            counts[PENDING] += 1


@kernel
def list_sources(
    start: int,
    stop: int,
    claims: Ints1D,
    chosen: Ints2D,
    assignments: Ints2D,
    gpu_outputs: int,
    cpu_outputs: int,
    row_bytes: int,
    sources: Ints2D,
) -> None:
    for token in range(len(chosen)):
        for rank in range(chosen.shape[1]):
            outputs = gpu_outputs if claims[chosen[token, rank]] else cpu_outputs
            sources[token, rank] = outputs + assignments[token, rank] * row_bytes


@kernel
def scatter_kv(
    start: int,
    stop: int,
    runs: Ints2D,
    element_bytes: int,
    packed: int,
    token_bytes: int,
    tables: Ints1D,
    positions: Ints1D,
) -> None:
    """Write the KV state that a GPU has packed to the blocks in RAM. A work item is a run."""
    for number in range(start, stop):
        run = runs[number]
        for token in range(len(positions)):
            block = positions[token] // KV_BLOCK
            target = ints_at(tables[token], block + 1)[block] + run[RUN_OFFSET]
            target += positions[token] % KV_BLOCK // run[RUN_GROUP] * run[RUN_POSITION_STRIDE]
            source = packed + token * token_bytes + run[RUN_TARGET]
            for index in range(run[RUN_COUNT]):
                if element_bytes == 2:
                    i16s_at(target + index * run[RUN_STRIDE], 1)[0] = i16s_at(source + 2 * index, 1)[0]
                else:
                    i32s_at(target + index * run[RUN_STRIDE], 1)[0] = i32s_at(source + 4 * index, 1)[0]
