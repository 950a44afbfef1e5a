"""What is timed. Each contender lives in a process of its own, so that no thread pool disturbs another."""

import ctypes
import functools
import time
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np


class Timing(NamedTuple):
    tokens_per_second: float
    last_logits: np.ndarray


class PeerSettings(NamedTuple):
    flash_attention: bool
    repack: bool
    micro_batch: int


@functools.cache
def _our_engine(model: str, threads: int) -> Any:
    from colibri_client.runner import Runner

    return Runner(model, None, None, threads, None).engine


def time_ours(model: str, threads: int, batches: list[list[int]]) -> Timing:
    from colibri_client.batch import Chunk

    engine = _our_engine(model, threads)
    sequence, started = engine.new_sequence(), time.perf_counter()
    for tokens in batches:
        logits = engine.forward([Chunk(sequence, tokens, 1)])
    return Timing(len(sequence.tokens) / (time.perf_counter() - started), logits[0])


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
def _peer_context(path: Path, threads: int, settings: PeerSettings) -> Any:
    llama = quiet_llama()
    parameters = llama.llama_context_default_params()
    parameters.n_ctx, parameters.n_batch, parameters.n_ubatch = 1024, 512, settings.micro_batch
    parameters.n_threads = parameters.n_threads_batch = threads
    parameters.flash_attn_type = int(settings.flash_attention)
    return llama.llama_init_from_model(_peer_model(path, settings.repack), parameters)


def time_peer(path: Path, threads: int, settings: PeerSettings, batches: list[list[int]]) -> Timing:
    """Through the C API, as llama-bench does it: the Python wrapper's sampling and copies are left out."""
    llama, context = quiet_llama(), _peer_context(path, threads, settings)
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    arrays = [(ctypes.c_int32 * len(tokens))(*tokens) for tokens in batches]
    started = time.perf_counter()
    for tokens in arrays:
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(tokens))):
            raise RuntimeError("llama_decode failed")
    llama.llama_synchronize(context)
    rate = sum(map(len, batches)) / (time.perf_counter() - started)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(_peer_model(path, settings.repack)))
    return Timing(rate, np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,)).copy())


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
