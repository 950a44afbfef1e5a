"""How near the GPU's kernels come to its memory's speed, on experts of GLM-5.2's size. It downloads nothing."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median

import click
import numpy as np

from colibri_client.experts.gpu.worker import Task, Worker, header_of
from colibri_kernels import ops
from colibri_kernels.common.layout import activation_width, zeros
from colibri_kernels.cuda import abi
from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.errors import GpuError
from colibrid.gpu.driver import Gpu, find_gpus
from colibrid.gpu.slots import slot_for
from colibrid.ipc.protocol import SCALES, Placed

TIMED = ("int4-tile-v1", "int8-tile-v1", "int4-g64-v1", "gguf-q4_k-v1", "gguf-q6_k-v1")
EXPERTS, TARGET = 8, 0.5  # a token's experts in one layer, which together outgrow any GPU's cache


def _tensors(encoding: str, shape: abi.Shape) -> dict[str, Placed]:
    tensors = {}
    for name, size in {"gate": shape[::-1], "up": shape[::-1], "down": shape[:]}.items():
        apart = ENCODINGS[encoding].scale_bytes(size)
        tensors[name] = Placed(encoding, size, 0, ENCODINGS[encoding].nbytes(size) - apart)
        tensors |= {name + SCALES: Placed("f32", size, 0, apart)} if apart else {}
    return tensors


def _seconds(gpu: Gpu, action: Callable[[], None], repeats: int) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        action()
    gpu.wait()
    return (time.perf_counter() - started) / repeats


def _measure(worker: Worker, encoding: str, shape: abi.Shape, rounds: int, repeats: int) -> bool:
    gpu = worker.gpu
    tensors = _tensors(encoding, shape)
    slot_bytes = slot_for(tensors).nbytes
    # No byte is above 63, so every scale is finite.
    weights = np.random.default_rng(0).integers(64, size=EXPERTS * slot_bytes, dtype=np.uint8)
    slots, spare = gpu.allocate(len(weights)), gpu.allocate(len(weights))
    gpu.upload(slots, weights.ctypes.data, len(weights))
    headers = np.array([header_of(tensors)] * EXPERTS)
    assignments = np.arange(EXPERTS)
    headers[:, abi.SLOT] = slots + slot_bytes * assignments
    x = zeros((1, activation_width(shape.model_dim)))
    outputs = zeros((EXPERTS, shape.model_dim))
    x.view(np.uint8)[0] = weights[: x.nbytes]
    task = Task(shape, ops.SILU, headers, x, 0 * assignments, outputs, assignments)

    def layer() -> None:
        worker.start(task)
        worker.finish(task)

    actions = (layer, lambda: worker.run_kernels(task, EXPERTS), lambda: gpu.copy(spare, slots, len(weights)))
    seconds = np.array([[_seconds(gpu, action, repeats) for action in actions] for _ in range(rounds + 1)][1:])
    whole, kernels, memory = (len(weights) * np.array([1, 1, 2]) / seconds).T  # a copy reads and writes
    gpu.free(slots)
    gpu.free(spare)
    share = median(kernels / memory)
    print(
        f"{encoding}: {median(kernels) / 1e9:.0f} GB/s, of {median(memory) / 1e9:.0f}: {share:.2f}, target {TARGET} "
        f"{'met' if share >= TARGET else 'MISSED'}. With the copies and Python, {median(whole) / 1e9:.0f} GB/s"
    )
    return share >= TARGET


@click.command()
@click.option("--rounds", default=9)
@click.option("--repeats", default=100, help="Layers in one timing.")
@click.option("--dims", nargs=2, default=(6144, 2048), help="An expert's model and hidden sizes.")
def main(rounds: int, repeats: int, dims: tuple[int, int]) -> None:
    """Decode one token's experts on each GPU. Exits 1 if a target is missed."""
    results = []
    try:
        for gpu in find_gpus():
            print(f"{gpu.name}, experts of {dims[0]} by {dims[1]}. Medians of alternated rounds")
            with gpu, ExitStack() as resources:
                worker = Worker(gpu, resources)
                results += [_measure(worker, encoding, abi.Shape(*dims), rounds, repeats) for encoding in TIMED]
    except GpuError as error:
        raise click.ClickException(str(error)) from error
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
