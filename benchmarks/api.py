"""The HTTP API: what requests gain by sharing passes, how it answers under load, and what it leaves behind."""

import json
import random
import re
import select
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import click

import colibri_client
from benchmarks.commands import daemon_bytes_read
from benchmarks.latency import command
from benchmarks.setting import Setting, colibrid, spread, verdict
from colibri_client.api.model_thread import IDLE_TRIM_SECONDS
from colibrid.common.sizes import MIB
from colibrid.formats.converted import read_converted

ROUNDS, TOKENS, MIXED_REQUESTS = 5, 128, 1000
SPEED_TARGET, BYTES_TARGET, HEALTH_TARGET, GROWTH_TARGET = 1.4, 1.15, 0.1, 16 * MIB
PROMPTS = (
    "Tell me a long story about a clockmaker who loses a day.",
    "Write a Python class for a priority queue, with comments.",
    "Explique en détail les causes de la Révolution française.",
    "Derive the quadratic formula, step by step.",
)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, port: int, pid: int) -> None:
        self.port, self.pid = port, pid

    def fetch(self, route: str, body: dict | None = None) -> str:
        with _DIRECT.open(f"http://127.0.0.1:{self.port}{route}", body and json.dumps(body).encode()) as response:
            return response.read().decode()

    def answer(self, prompt: str, tokens: int = TOKENS) -> str:
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "seed": 1, "ignore_eos": True}
        return json.loads(self.fetch("/v1/chat/completions", body))["choices"][0]["message"]["content"]

    def own_bytes(self) -> int:
        """Without what it maps of the daemon's."""
        return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0])


@contextmanager
def serving(setting: Setting, *flags: str, model: str = "granite") -> Iterator[Server]:
    log = setting.home / "serve.log"
    arguments = command("colibri-client", "serve", model, "--port=0", f"--threads={setting.threads}", *flags)
    with log.open("w") as file, subprocess.Popen(arguments, stderr=file) as process:
        try:
            while not (found := re.search(r":(\d+)/v1", log.read_text())):
                if process.poll() is not None:
                    raise click.ClickException(log.read_text())
                time.sleep(0.1)
            yield Server(int(found[1]), process.pid)
        finally:
            process.terminate()


def _status() -> dict:
    with colibri_client.connect() as daemon:
        return daemon.status()


def _apart_and_together(server: Server, rounds: int, tokens: int) -> Iterator[tuple[float, float, float]]:
    """For each round: tokens a second apart and together, and the ratio of the bytes read."""
    answers = set()
    for round_ in range(-1, rounds):
        seconds, read = {}, {}
        for at_once in (1, len(PROMPTS))[:: -1 if round_ % 2 else 1]:
            before, started = daemon_bytes_read(), time.perf_counter()
            with ThreadPoolExecutor(at_once) as threads:
                answers.add(tuple(threads.map(lambda prompt: server.answer(prompt, tokens), PROMPTS)))
            seconds[at_once > 1] = time.perf_counter() - started
            read[at_once > 1] = daemon_bytes_read() - before
        if len(answers) > 1:
            raise click.ClickException("batching changed an answer")
        if round_ >= 0:
            total = tokens * len(PROMPTS)
            yield total / seconds[False], total / seconds[True], read[False] / max(1, read[True])


def _in_ram(setting: Setting) -> bool:
    with serving(setting) as server, ThreadPoolExecutor(1) as thread:
        apart, together, _ = zip(*_apart_and_together(server, setting.rounds or ROUNDS, TOKENS), strict=True)
        prefill, waits = thread.submit(server.answer, topics["specialnames"][:16000], 1), []
        while not prefill.done():
            started = time.perf_counter()
            server.fetch("/health")
            waits.append(time.perf_counter() - started)
            time.sleep(0.05)
        prefill.result()
    gains = [four / one for one, four in zip(apart, together, strict=True)]
    results = [median(gains) >= SPEED_TARGET, max(waits) <= HEALTH_TARGET]
    print(
        f"in RAM: {median(apart):.0f} tokens/s one at a time, {median(together):.0f} four at once: {spread(gains)}, "
        f"target {SPEED_TARGET} {verdict(results[0])}\n"
        f"/health, {len(waits)} times during a prefill: median {1000 * median(waits):.0f} ms, "
        f"longest {1000 * max(waits):.0f} ms, target {1000 * HEALTH_TARGET:.0f} {verdict(results[1])}"
    )
    return all(results)


def _quarter_cached(setting: Setting) -> bool:
    manifest = read_converted(setting.granite)
    experts = sum(tensor.nbytes for expert in manifest.experts for tensor in expert.matrices.values())
    colibrid("stop")
    colibrid("kv", "clear")
    colibrid("stop")
    state = 30 * MIB  # of four conversations
    colibrid("serve", "--detach", f"--ram={sum(x.nbytes for x in manifest.dense.values()) + experts // 4 + state}")
    with serving(setting) as server:
        apart, together, savings = zip(*_apart_and_together(server, setting.rounds or 3, TOKENS // 2), strict=True)
        [counts] = [model["experts"] for model in _status()["models"] if model["name"] == "granite"]
    print(
        f"with {counts['ram'] / counts['total']:.0%} of the experts cached: {median(apart):.1f} and "
        f"{median(together):.1f} tokens/s, and {spread(savings)} times fewer bytes read, "
        f"target {BYTES_TARGET} {verdict(median(savings) >= BYTES_TARGET)}"
    )
    return median(savings) >= BYTES_TARGET


def _visit(server: Server, seed: int) -> None:
    choose = random.Random(seed)
    route = choose.choice(["/v1/chat/completions", "/v1/completions", "/v1/messages"])
    text = topics["execmodel"][100 * choose.randrange(20) :][: choose.randrange(1, 400)]
    body = {"messages": [{"role": "user", "content": text}], "prompt": text, "max_tokens": choose.randint(0, 8)}
    extras = [{}, {"response_format": {"type": "json_object"}}, {"temperature": 0}, {"cache_prompt": False}]
    data = json.dumps(body | choose.choice(extras) | {"stream": choose.random() < 0.5}).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
    deadline = time.monotonic() + (choose.random() if choose.random() < 0.5 else 600)
    with socket.create_connection(("127.0.0.1", server.port)) as line:
        line.sendall(head.encode() + data)
        while select.select([line], [], [], max(0, deadline - time.monotonic()))[0] and line.recv(1 << 16):
            pass


def _mixed(setting: Setting) -> bool:
    colibrid("stop")
    colibrid("serve", "--detach", "--ram=700M")  # so that experts are missed, and held
    with serving(setting) as server, ThreadPoolExecutor(8) as threads:
        sizes = []
        for seeds in (range(-200, 0), range(MIXED_REQUESTS)):
            list(threads.map(lambda seed: _visit(server, seed), seeds))
            server.answer("Hi", 2)
            time.sleep(IDLE_TRIM_SECONDS + 1)
            sizes.append(server.own_bytes())
        colibrid("kv", "clear")
        time.sleep(1)
        held, metrics = _status()["kv"]["ram_bytes"], server.fetch("/metrics")
    colibrid("stop")
    left = sum(map(float, re.findall(r'colibri_requests_total.*status="499"} (\S+)', metrics)))
    logs = (setting.home / "serve.log").read_text() + (setting.home / "state/daemon.log").read_text()
    is_clean = not held and "Traceback" not in logs and sizes[1] - sizes[0] <= GROWTH_TARGET
    print(
        f"{MIXED_REQUESTS} mixed requests after 200 to warm up, {left:.0f} of all cut off: the server's memory goes "
        f"from {sizes[0] / MIB:.0f} to {sizes[1] / MIB:.0f} MiB, {held} KV bytes stay held, {verdict(is_clean)}"
    )
    return is_clean


def run(setting: Setting) -> bool:
    return all([_in_ram(setting), _quarter_cached(setting), _mixed(setting)])
