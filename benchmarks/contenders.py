"""What is timed. Each contender lives in a process of its own, so that no thread pool disturbs another."""

import ctypes
import functools
import itertools
import resource
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np


class Timing(NamedTuple):
    tokens_per_second: float
    last_logits: np.ndarray
    bytes_read: int
    routing: Sequence[np.ndarray] = ()  # in every pass, the untimed ones too: the tokens that chose each expert


class PeerSettings(NamedTuple):
    flash_attention: bool
    repack: bool
    micro_batch: int


@functools.cache
def _our_runner(model: str, threads: int) -> Any:
    from colibri_client.engine.runner import Runner

    return Runner(model, None, None, threads, None)


def time_ours(model: str, threads: int, batches: list[list[int]], warm_up: Sequence[list[int]] = ()) -> Timing:
    from colibri_client.runtime.batch import Chunk

    engine = _our_runner(model, threads).engine
    sequence, routing = engine.new_sequence(), []

    def forward(tokens: list[int]) -> np.ndarray:
        logits = engine.forward([Chunk(sequence, tokens, 1)])
        routing.append(engine.misses.routing_counts.counts.copy())
        return logits

    for tokens in warm_up:
        forward(tokens)
    read, started = read_by_daemon(), time.perf_counter()
    for tokens in batches:
        logits = forward(tokens)
    rate = sum(map(len, batches)) / (time.perf_counter() - started)
    return Timing(rate, logits[0], read_by_daemon() - read, routing)


def windows_in(text: Path, model: str, threads: int, count: int) -> list[list[int]]:
    """The windows that `eval` would score, in this model's tokens."""
    from colibri_client.evaluation.perplexity import windows_of

    with text.open() as file:
        return list(
            itertools.islice(windows_of(file, _our_runner(model, threads).tokenizer, 512, lambda _: None), count)
        )


def evaluate_ours(models: list[str], against: str | None, threads: int, windows: list[list[int]]) -> list[Any]:
    from colibri_client.evaluation.perplexity import evaluate

    return evaluate([_our_runner(each, threads) for each in models], against and _our_runner(against, threads), windows)


def read_by_daemon() -> int:
    """As the kernel counts it, so that cancelled and background reads are in it too."""
    import colibri_client

    with colibri_client.connect() as daemon:
        words = Path(f"/proc/{daemon.status()['pid']}/io").read_text().split()
    return int(words[words.index("read_bytes:") + 1])


@functools.cache
def quiet_llama() -> ModuleType:
    import logging

    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
    llama_cpp.llama_backend_init()
    return llama_cpp


@functools.cache
def _peer_model(path: Path, repack: bool) -> Any:
    llama = quiet_llama()
    parameters = llama.llama_model_default_params()
    parameters.use_extra_bufts = repack
    return llama.llama_model_load_from_file(bytes(path), parameters)


@functools.cache
def _peer_context(path: Path, threads: int, settings: PeerSettings, context: int) -> Any:
    llama = quiet_llama()
    parameters = llama.llama_context_default_params()
    parameters.n_ctx, parameters.n_batch, parameters.n_ubatch = context, 512, settings.micro_batch
    parameters.n_threads = parameters.n_threads_batch = threads
    parameters.flash_attn_type = int(settings.flash_attention)
    return llama.llama_init_from_model(_peer_model(path, settings.repack), parameters)


def time_peer(
    path: Path, threads: int, settings: PeerSettings, batches: list[list[int]], warm_up: Sequence[list[int]] = ()
) -> Timing:
    """Through the C API, as llama-bench does it: the Python wrapper's sampling and copies are left out."""
    llama, context = (
        quiet_llama(),
        _peer_context(path, threads, settings, max(1024, sum(map(len, [*warm_up, *batches])))),
    )
    llama.llama_memory_clear(llama.llama_get_memory(context), False)

    def decode(some: Sequence[list[int]]) -> None:
        for tokens in some:
            array = (ctypes.c_int32 * len(tokens))(*tokens)
            if llama.llama_decode(context, llama.llama_batch_get_one(array, len(tokens))):
                raise RuntimeError("llama_decode failed")
        llama.llama_synchronize(context)

    decode(warm_up)
    sectors, started = resource.getrusage(resource.RUSAGE_SELF).ru_inblock, time.perf_counter()
    decode(batches)
    rate = sum(map(len, batches)) / (time.perf_counter() - started)
    read = 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - sectors)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(_peer_model(path, settings.repack)))
    return Timing(rate, np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,)).copy(), read)


def peer_perplexity(path: Path, threads: int, windows: list[list[int]]) -> float:
    """Over the second half of each window, as `eval` and llama.cpp's own tool have it."""
    size = len(windows[0])
    options = {"n_ctx": size, "n_batch": size, "n_threads_batch": threads, "logits_all": True, "verbose": False}
    losses = []
    with closing(quiet_llama().Llama(str(path), **options)) as peer:
        for window in windows:
            peer.reset()
            peer.eval(window)
            scored = window[size // 2 + 1 :]
            losses += (-peer.logits_to_logprobs(peer.scores[size // 2 : size - 1])[range(len(scored)), scored]).tolist()
    return float(np.exp(np.mean(losses)))


@functools.cache
def _memory_reader(threads: int) -> Any:
    import numba

    numba.set_num_threads(threads)
    words = np.ones(1 << 27, np.int64)  # 1 GiB, far past any cache

    @numba.njit(parallel=True)
    def add_up(words: np.ndarray) -> int:
        total = 0
        for index in numba.prange(len(words)):
            total += words[index]
        return total

    add_up(words)
    return functools.partial(add_up, words), words.nbytes


def memory_bytes_per_second(threads: int) -> float:
    """A plain vectorised sum, which owes nothing to our kernels. It runs about as long as a decode does."""
    (read, nbytes), passes = _memory_reader(threads), 30
    started = time.perf_counter()
    for _ in range(passes):
        read()
    return passes * nbytes / (time.perf_counter() - started)
