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

from benchmarks.commands import SAMPLING, Answer, Prompt

LOADING_SECONDS = 300


class Timing(NamedTuple):
    tokens_per_second: float
    last_logits: np.ndarray


class PeerSettings(NamedTuple):
    flash_attention: bool
    repack: bool
    micro_batch: int


@functools.cache
def _our_runner(model: str, threads: int) -> Any:
    from colibri_client.engine.runner import Runner

    return Runner(model, None, None, threads, None)


def time_ours(model: str, threads: int, batches: list[list[int]], warm_up: Sequence[list[int]] = ()) -> Timing:
    """The engine alone, on given tokens."""
    from colibri_client.runtime.batch import Chunk

    engine = _our_runner(model, threads).engine
    with engine.new_sequence() as sequence:
        for tokens in warm_up:
            engine.forward([Chunk(sequence, tokens, 1)])
        started = time.perf_counter()
        for tokens in batches:
            logits = engine.forward([Chunk(sequence, tokens, 1)])
        return Timing(sum(map(len, batches)) / (time.perf_counter() - started), logits[0])


def wait_until_loaded(model: str, threads: int) -> None:
    """Once a model that fits has been used, the daemon reads the rest of it in the background."""
    time_ours(model, threads, [[1]])
    engine = _our_runner(model, threads).engine
    engine.bytes_read()  # This also reports that use.
    deadline = time.monotonic() + LOADING_SECONDS
    while engine.fraction_in_memory < 1:
        if time.monotonic() > deadline:
            raise RuntimeError(f"{model} is not all in memory after {LOADING_SECONDS} s")
        time.sleep(0.1)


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


@functools.cache
def quiet_llama() -> ModuleType:
    import logging

    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
    llama_cpp.llama_backend_init()
    return llama_cpp


@functools.cache
def peer_model(path: Path, repack: bool) -> Any:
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
    return llama.llama_init_from_model(peer_model(path, settings.repack), parameters)


def _cleared_context(path: Path, threads: int, settings: PeerSettings, tokens: int) -> Any:
    llama = quiet_llama()
    context = _peer_context(path, threads, settings, -(-tokens // 1024) * 1024)
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    return context


def _decode(context: Any, tokens: list[int]) -> None:
    llama = quiet_llama()
    array = (ctypes.c_int32 * len(tokens))(*tokens)  # A batch only points at it.
    if llama.llama_decode(context, llama.llama_batch_get_one(array, len(tokens))):
        raise RuntimeError("llama_decode failed")


def time_peer(path: Path, threads: int, settings: PeerSettings, batches: list[list[int]]) -> Timing:
    """The engine alone, on given tokens, as llama-bench does it."""
    llama = quiet_llama()
    context = _cleared_context(path, threads, settings, sum(map(len, batches)))
    started = time.perf_counter()
    for tokens in batches:
        _decode(context, tokens)
    llama.llama_synchronize(context)
    rate = sum(map(len, batches)) / (time.perf_counter() - started)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(peer_model(path, settings.repack)))
    return Timing(rate, np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,)).copy())


def _peer_sampler(seed: int) -> Any:
    llama = quiet_llama()
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_k(SAMPLING["top_k"]))
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_p(SAMPLING["top_p"], 1))
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_temp(SAMPLING["temperature"]))
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_dist(seed))
    return chain


def peers_answer(
    path: Path, threads: int, settings: PeerSettings, prompt: Prompt, decoded_tokens: int, seed: int
) -> Answer:
    """With its own C samplers. Its process stays warm from turn to turn, as its server would."""
    llama = quiet_llama()
    context = _cleared_context(path, threads, settings, len(prompt.tokens) + decoded_tokens)
    sampler = _peer_sampler(seed)
    sectors = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    started = time.perf_counter()
    for start in range(0, len(prompt.tokens), 512):
        _decode(context, prompt.tokens[start : start + 512])
    token = llama.llama_sampler_sample(sampler, context, -1)
    prefilled = time.perf_counter()
    for _ in range(decoded_tokens):
        _decode(context, [token])
        token = llama.llama_sampler_sample(sampler, context, -1)
    ended = time.perf_counter()
    llama.llama_sampler_free(sampler)
    return Answer(
        prefill_rate=len(prompt.tokens) / (prefilled - started),
        decode_rate=decoded_tokens / (ended - prefilled),
        bytes_read=512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - sectors),
        seconds=ended - started,
    )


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
