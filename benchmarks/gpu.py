"""Decode and prefill on a GPU, beside a CUDA build of llama.cpp if there is one. It downloads nothing."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import NamedTuple

import click
import numpy as np
import tokenizers

from benchmarks import llama_server, random_qwen
from benchmarks.random_gguf import END_TOKEN
from benchmarks.setting import colibrid, own_process, spread, verdict
from colibrid.cache.vram_budget import HEADROOM_BYTES
from colibrid.common.errors import GpuError
from colibrid.common.machine import default_threads
from colibrid.common.sizes import MIB, format_size, parse_size
from colibrid.common.terminal import parsed_by, say
from colibrid.formats.folders import documents_for, read_manifest
from colibrid.gpu.driver import Gpu, find_gpus

SMALL = random_qwen.Sizes(layers=2, dim=256, heads=2, kv_heads=1, experts=8, top_k=2, hidden_dim=256, vocabulary=512)
SAMPLING = {"temperature": 1.0, "top_k": 40, "top_p": 1.0, "min_p": 0.0}
SHORT_PROMPT_TOKENS = 16
FILL_SECONDS = 600  # at most, for the daemon to bring the experts in


class Case(NamedTuple):
    title: str
    vram_bytes: int | None  # for each engine. None is the whole card
    prompt_tokens: int
    decode_tokens: int  # if there are any, they are what is timed
    target: float


class Contest(NamedTuple):
    model: Path
    text: list[int]  # prompts are cut from these tokens
    threads: int
    peer: Path | None


def _text_for(model: Path, is_random: bool) -> list[int]:
    """Real prose for a real model, so that its routing is real."""
    tokenizer = tokenizers.Tokenizer.from_str(documents_for(read_manifest(model))["tokenizer.json"])
    if is_random:
        return np.random.default_rng(0).integers(END_TOKEN + 1, tokenizer.get_vocab_size(), 1 << 16).tolist()
    return tokenizer.encode("\n".join(topics.values())).ids


def _requests(case: Case, text: list[int], seed: int) -> list[tuple[list[int], int, dict[str, object]]]:
    """One to warm up with, and then the timed one."""
    starts = np.random.default_rng(seed).integers(len(text) - case.prompt_tokens, size=2)
    prompts = [text[start : start + case.prompt_tokens] for start in starts]
    return [(prompt, case.decode_tokens + 1, SAMPLING | {"seed": seed + n}) for n, prompt in enumerate(prompts)]


def _time_ours(contest: Contest, case: Case, seed: int) -> float:
    """In a process of its own, since a CUDA context takes VRAM until its process ends."""
    from colibri_client.engine.runner import Runner
    from colibri_client.generation.report import Report
    from colibrid.ipc import protocol

    runner = Runner(contest.model, None, None, contest.threads, None)
    engine = runner.engine
    everything = list(range(engine.experts.count))
    engine._connection.send(protocol.RoutingReport(16, everything, [1] * len(everything), 0, 0))
    Runner(contest.model, None, None, 1, None).close()  # a client's arrival makes the daemon load what it has seen used
    deadline = time.monotonic() + FILL_SECONDS
    while engine.fraction_in_memory < 1 and time.monotonic() < deadline:
        time.sleep(0.2)
    for prompt, tokens, options in _requests(case, contest.text, seed):
        report = Report()
        fixed = {"max_tokens": tokens, "ignore_eos": True, "prompt_cache": False, "draft": 0}
        list(runner.generate(prompt, options | fixed, report))
    is_on_gpu = engine.experts.uses_vram
    runner.close()
    if not is_on_gpu:
        raise GpuError("the model did not run on the GPU")
    return report.decoded_tokens / report.decode_seconds if case.decode_tokens else len(prompt) / report.prefill_seconds


def _our_turn(contest: Contest, case: Case, seed: int) -> float:
    with ExitStack() as resources:
        colibrid("serve", "--detach", "--no-preload", "--vram=auto")
        resources.callback(colibrid, "stop")
        return own_process(resources)(_time_ours, contest, case, seed)


def _peers_turn(contest: Contest, case: Case, seed: int, settings: list[object]) -> float:
    assert contest.peer
    context = case.prompt_tokens + case.decode_tokens + 64
    common = ["-m", contest.model, "-t", contest.threads, "-c", context, "-np", 1, "-fa", "on", "-b", 4096]
    with llama_server.serving(contest.peer, [*common, *settings]) as url:
        for request in _requests(case, contest.text, seed):
            prefill, decode = llama_server.complete(url, *request)
    return decode if case.decode_tokens else prefill


def _peers_settings(contest: Contest, case: Case) -> Iterator[list[object]]:
    """Its own fitting of layers and experts to the card, and then each size of its expert cache if it has one."""
    assert contest.peer
    if case.vram_bytes is None:
        yield ["-ngl", 999]
        return
    has_cache = llama_server.has_option(contest.peer, "--moe-cache-mib")
    for micro_batch in (512,) if case.decode_tokens else (1024, 2048, 4096):
        for margin_mib in (256, 1024):
            yield ["-ub", micro_batch, "--fit-target", margin_mib]
        for share in (0.5, 0.65, 0.75) if has_cache else ():
            cache = [
                "-ub",
                micro_batch,
                "-ngl",
                999,
                "--cpu-moe",
                "--moe-cache-mib",
                int(share * case.vram_bytes / MIB),
            ]
            for cpu_share in (0, 0.5, 1) if case.decode_tokens else (0,):
                yield [*cache, "--moe-cache-cpu-share", cpu_share]


def _peers_best(contest: Contest, case: Case) -> list[object]:
    say(f"Finding llama.cpp's best settings for: {case.title}")
    tried = []
    failure = None
    for settings in _peers_settings(contest, case):
        try:
            tried.append((_peers_turn(contest, case, 0, settings), settings))
        except llama_server.PeerFailedError as error:
            failure = error
    if not tried:
        raise click.ClickException(f"{contest.peer} ran with none of the settings that were tried: {failure}")
    return max(tried, key=lambda each: each[0])[1]


@contextmanager
def _leaving(gpu: Gpu, nbytes: int | None) -> Iterator[None]:
    """Take the rest of the card meanwhile, so that both engines see a smaller one."""
    with ExitStack() as resources:
        resources.callback(gpu.close)
        if nbytes and gpu.free_bytes > nbytes:
            resources.callback(gpu.free, gpu.allocate(gpu.free_bytes - nbytes))
        yield


def _play(contest: Contest, case: Case, rounds: int) -> bool:
    best = _peers_best(contest, case) if contest.peer else None
    ours, theirs = [], []
    for seed in range(1, rounds + 1):
        for is_ours in (True, False)[:: 1 if seed % 2 else -1]:
            if is_ours:
                ours.append(_our_turn(contest, case, seed))
            elif best:
                theirs.append(_peers_turn(contest, case, seed, best))
    if not best:
        print(f"{case.title}: {spread(ours)} tokens/s, with no peer", flush=True)
        return True
    ratios = np.divide(ours, theirs)
    is_met = bool(median(ratios) >= case.target)
    print(
        f"{case.title}: {median(ours):.1f} tokens/s, llama.cpp {median(theirs):.1f}: {spread(ratios)}, "
        f"target {case.target} {verdict(is_met)}\n    llama.cpp's best: {' '.join(map(str, best))}",
        flush=True,
    )
    return is_met


@click.command()
@click.option("--rounds", type=click.IntRange(min=1), default=3)
@click.option("--threads", type=click.IntRange(min=1), default=default_threads)
@click.option("--vram", default="8G", callback=parsed_by(parse_size), help="The size of the smaller card.")
@click.option("--prompt-tokens", type=click.IntRange(1, 32768), default=4096)
@click.option("--decode-tokens", type=click.IntRange(min=1), default=256)
@click.option(
    "--peer", type=click.Path(exists=True, path_type=Path), help="A llama-server. By default, the one on PATH."
)
@click.option("--no-peer", is_flag=True)
@click.option("--model", type=click.Path(exists=True, path_type=Path), help="A real GGUF, in place of the random one.")
@click.option("--small", is_flag=True, help="A model of 2 MB, to try the benchmark itself.")
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the model in this folder for next time.")
def main(
    rounds: int,
    threads: int,
    vram: int,
    prompt_tokens: int,
    decode_tokens: int,
    peer: Path | None,
    no_peer: bool,
    model: Path | None,
    small: bool,
    keep: Path | None,
) -> None:
    """Time a random model of Qwen3-30B-A3B's shapes on the first GPU. Exits 1 if a target is missed."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    found = None if no_peer else peer or shutil.which("llama-server")
    sizes = SMALL if small else random_qwen.Sizes()
    smaller = f"with {format_size(vram)}"
    limit = vram + small * HEADROOM_BYTES  # a small model is given room beside what the daemon leaves to clients
    cases = [
        Case("decode, wholly on the card", None, SHORT_PROMPT_TOKENS, decode_tokens, 1.0),
        Case(f"decode {smaller}", limit, SHORT_PROMPT_TOKENS, decode_tokens, 1.5),
        Case(f"prefill of {prompt_tokens} {smaller}", limit, prompt_tokens, 0, 1.0),
    ]
    results = []
    with ExitStack() as resources:
        # Not in /tmp, which may be memory.
        home = (keep or Path(resources.enter_context(tempfile.TemporaryDirectory(".bench", dir=".")))).absolute()
        for name in [name for name in os.environ if name.startswith("COLIBRI_") and name != "COLIBRI_SIMD"]:
            del os.environ[name]
        os.environ["COLIBRI_HOME"] = str(home)
        path = (model or home / f"qwen-{sizes.layers}.gguf").absolute()
        try:
            gpu = find_gpus()[0]
            if not path.exists():
                say("Writing the model")
                home.mkdir(parents=True, exist_ok=True)
                random_qwen.write(path, sizes)
            contest = Contest(path, _text_for(path, model is None), threads, Path(found) if found else None)
            print(f"{gpu.name}, {threads} threads. Medians of alternated rounds (lowest to highest)")
            for case in cases:
                if not case.vram_bytes and gpu.free_bytes < 1.1 * contest.model.stat().st_size + HEADROOM_BYTES:
                    print(f"{case.title}: skipped, since the model doesn't fit there")
                    continue
                with _leaving(gpu, case.vram_bytes):
                    results.append(_play(contest, case, rounds))
        except GpuError as error:
            raise click.ClickException(str(error)) from error
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
