"""Ray nodes that all lie on this host: the cost of a hop, the gain from a second node's memory, and losses."""

import json
import random
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from statistics import median

import numpy as np

from benchmarks import glm
from benchmarks.latency import command
from benchmarks.setting import Setting, own_process, spread, verdict
from colibri_client.distributed import runner_class
from colibri_client.generation.report import Report
from colibri_client.runtime.batch import Chunk
from colibrid.cluster.split import Machine, Splitter
from colibrid.cluster.state import Rates, read_node
from colibrid.common.sizes import GIB
from colibrid.formats.folders import read_manifest
from tests.support import tiny
from tests.support.local_cluster import at_home
from tests.support.ray_nodes import RayNode

HOP_SECONDS = 0.002
SPEED_UP = 3
RAM_SHARE = 0.6
DRIVE_RATE = 500e6
TOKENS = 128
KILLS = 50
PROMPTS = ("Write a long story about rain.", "Explain how a hash table works.", "Plan a week in Portugal.")
# For the estimate.
GLM_RAM_BYTES = 56 * GIB  # what a daemon takes of 64
NVME_RATE = 3.5e9
ETHERNET_RATE = 117e6
ETHERNET_SECONDS = 0.0002


@contextmanager
def _nodes(setting: Setting, count: int) -> Iterator[list[RayNode]]:
    """The first has started the cluster, and has Granite. Its `line` joins it."""
    folder = setting.home / "nodes"
    with ExitStack() as resources:
        resources.callback(shutil.rmtree, folder)
        nodes = [resources.enter_context(closing(RayNode(folder, f"node{number}"))) for number in range(count)]
        nodes[0].line = nodes[0].start()
        nodes[0].colibrid("add", setting.granite)
        yield nodes


def _token_seconds(home: object, tokens: list[int], threads: int, rounds: int) -> tuple[list[float], list[float]]:
    """Of one machine and of the cluster, in alternated rounds, with every expert in memory."""
    seconds: tuple[list[float], list[float]] = ([], [])
    with at_home(home), ExitStack() as resources:
        runners = [runner_class(cluster)("granite", None, None, threads, None) for cluster in (False, True)]
        for runner in runners:
            resources.callback(runner.close)
            runner.logits(tokens)
        for _ in range(rounds):
            for runner, found in zip(runners, seconds, strict=True):
                with runner.engine.new_sequence() as sequence:
                    started = time.perf_counter()
                    for token in tokens:
                        runner.engine.forward([Chunk(sequence, [token], 1)])
                    found.append((time.perf_counter() - started) / len(tokens))
    return seconds


def _hop_seconds(setting: Setting, head: RayNode, stages: int) -> float:
    """A token goes to each stage, and then back to the caller. All that it loses on the way counts."""
    with ExitStack() as resources:
        alone, spread_out = own_process(resources)(
            _token_seconds, head.home, setting.prose()[:TOKENS], setting.threads, setting.rounds or 5
        )
    hops = [1e3 * (more - less) / (stages + 1) for less, more in zip(alone, spread_out, strict=True)]
    times = f"{1e3 * median(spread_out):.1f} ms a token, against {1e3 * median(alone):.1f}"
    is_met = median(hops) < 1e3 * HOP_SECONDS
    print(f"  {stages} nodes, all in RAM: {times}. {spread(hops)} ms for each of {stages + 1} hops: {verdict(is_met)}")
    return median(hops) / 1e3


def _answers(home: object, threads: int, cluster: bool) -> list[Report]:
    reports = [Report() for _ in PROMPTS]
    with at_home(home), closing(runner_class(cluster)("granite", None, None, threads, None)) as runner:
        for text, report in zip(PROMPTS, reports, strict=True):
            prompt = runner.encode_chat([{"role": "user", "content": text}])
            list(runner.generate(prompt, {"max_tokens": TOKENS, "seed": 1, "ignore_eos": True, "draft": 0}, report))
    return reports[1:]  # The first warms the caches.


def _throttled(setting: Setting, nodes: list[RayNode]) -> bool:
    head = nodes[0]
    ram = int(RAM_SHARE * head.model_status("granite")["size_bytes"])
    rates: dict[bool, list[float]] = {False: [], True: []}
    misses = dict.fromkeys(rates, 0)
    texts = set()
    for _ in range(setting.rounds or 3):
        for cluster in (False, True):
            for node in nodes:
                rule = {"rate": DRIVE_RATE}
                node.serve_faulty(ram, {setting.granite: rule, node.home / "models/granite": rule})
            with ExitStack() as resources:
                reports = own_process(resources)(_answers, head.home, setting.threads, cluster)
            rates[cluster].append(sum(x.decoded_tokens for x in reports) / sum(x.decode_seconds for x in reports))
            misses[cluster] += sum(report.expert_misses for report in reports)
            texts.add(tuple(report.text for report in reports))
    ratios = np.divide(rates[True], rates[False]).tolist()
    is_met = median(ratios) >= SPEED_UP and not misses[True] and len(texts) == 1
    print(
        f"  --ram at {RAM_SHARE:.0%} of the model, drives of {DRIVE_RATE / 1e6:.0f} MB/s, {len(texts)} distinct answer:"
    )
    for cluster, title in ((False, "one machine"), (True, "two nodes")):
        print(f"    {title}: {spread(rates[cluster])} tokens/s, {misses[cluster]} misses")
    print(f"    {spread(ratios)} times as fast: {verdict(is_met)}")
    return is_met


def _estimate(setting: Setting, memory_rate: int, hop_seconds: float) -> None:
    folder = setting.home / "glm"
    glm.write(folder, glm.CONFIG, glm.as_container, setting.checkpoint / "tokenizer.json", lambda _: False)
    splitter = Splitter(read_manifest(folder))
    shutil.rmtree(folder)
    # The residual, and the positions that an indexer has chosen.
    token_bytes = 4 * glm.CONFIG["hidden_size"] + 8 * glm.CONFIG["index_topk"]
    hop_seconds += ETHERNET_SECONDS + 2 * token_bytes / ETHERNET_RATE  # Ray takes small results by way of the caller.
    print(f"  An estimate for GLM-5.2 at int4, on machines of 64 GB with drives of {NVME_RATE / 1e9} GB/s:")
    for rate in (memory_rate, 60e9):
        speeds = []
        for count in (1, 2, 4, 8):
            rates = Rates(int(rate), 1, int(NVME_RATE))
            machines = [Machine(str(n), GLM_RAM_BYTES, 0, rates, 1 << 50, frozenset()) for n in range(count)]
            caller = splitter.estimate(machines[0], splitter.ends)
            machines[0] = machines[0]._replace(ram_bytes=GLM_RAM_BYTES - caller.min_ram_bytes)
            stages = [
                splitter.estimate(machines[int(x.key)], splitter.load_of(x.layers)) for x in splitter.best(machines)
            ]
            seconds = caller.seconds + sum(x.seconds for x in stages) + (count > 1) * (count + 1) * hop_seconds
            speeds.append(f"{count}: {1 / seconds:.2f} ({np.mean([x.cached_share for x in stages]):.0%} cached)")
        print(f"    with kernels that read {rate / 1e9:.0f} GB/s, tokens/s on {', '.join(speeds)}")


def run(setting: Setting) -> bool:
    with _nodes(setting, 3) as (head, second, third):
        second.join(head.line)
        hops = [_hop_seconds(setting, head, 2)]
        third.join(head.line)
        hops.append(_hop_seconds(setting, head, 3))
        with at_home(head.home):
            memory_rate = read_node().rates.memory
    with _nodes(setting, 2) as nodes:
        nodes[1].join(nodes[0].line)
        is_met = _throttled(setting, nodes)
    _estimate(setting, memory_rate, max(hops))
    return is_met and max(hops) < HOP_SECONDS


def run_losses(setting: Setting) -> bool:
    """A tiny model with recurrent state and drafts gives an answer. One of three nodes is killed on the way."""
    draws = random.Random(0)
    flags = (
        "All work and no play. " * 100,
        "--max-tokens=300",
        "--ignore-eos",
        "--draft=2",
        "--prefill-chunk=64",
        "--json",
    )
    wrong = recovered = tries = 0
    seconds = []
    with _nodes(setting, 3) as (head, *others):
        config = tiny.QWEN35 | tiny.WITH_HEAD | {"max_position_embeddings": 4096, "num_hidden_layers": 3}
        head.colibrid("add", tiny.write_model(setting.home / "nodes/m", **config))
        for node in others:
            node.join(head.line)
        while recovered < (setting.rounds or KILLS):
            tries += 1
            arguments = ("m", f"{tries} {flags[0]}", *flags[1:], f"--seed={tries}")
            expected = head.answer(*arguments)["token_ids"]
            victim = draws.choice(others)
            process = head.spawn(command("colibri-client", "run", *arguments, "--cluster"), stdin=subprocess.DEVNULL)
            while not victim.status()["clients"] and process.poll() is None:
                time.sleep(0.02)
            time.sleep(draws.uniform(0, 2))
            victim.kill()
            killed = time.perf_counter()
            out, said = process.communicate()
            seconds.append(time.perf_counter() - killed)
            recovered += b"lost " in said  # or else it had all its tokens by then
            wrong += bool(process.returncode) or json.loads(out)["token_ids"] != expected
            victim.join(head.line)
    print(f"  {tries} kills, {recovered} noticed by the client: {wrong} wrong answers or errors. {verdict(not wrong)}")
    print(f"  From a kill to the answer's end: {spread(seconds)} s")
    return not wrong
