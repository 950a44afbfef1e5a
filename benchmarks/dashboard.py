"""An open page, on a model with as many experts as GLM-5.2: what it costs the server, and how smoothly it draws."""

import math
import os
import shutil
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import colibri_client
from benchmarks.api import serving
from benchmarks.browser import headless
from benchmarks.grid import write_grid
from benchmarks.latency import command, seconds_to_first_byte
from benchmarks.setting import Setting, colibrid, spread, verdict

ROUNDS, SECONDS, TOKENS_PER_SECOND = 3, 10, 4
CPU_TARGET, FRAMES_TARGET = 3, 30  # percent of one core, and frames a second
LAYERS, EXPERTS = 76, 256
COUNT_FRAMES = "window.frames_ = 0; (function count() { frames_++; requestAnimationFrame(count); })()"


def _cpu_seconds(*pids: int) -> float:
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split() for pid in pids)
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")


def _watch(page: Any, url: str, model: Any, pids: tuple[int, int]) -> tuple[float, float]:
    """The share of a core that these processes take while another client generates, and the page's frame rate."""
    page.goto(url)
    page.wait_for_timeout(1000)
    pieces = model.chat([{"role": "user", "content": "Hi"}], seed=1, prompt_cache=False)
    next(pieces)
    frames, cpu, started = page.evaluate("frames_"), _cpu_seconds(*pids), time.perf_counter()
    page.mouse.move(900, 400)
    page.mouse.down()
    tokens = 0
    while (seconds := time.perf_counter() - started) < SECONDS:
        if url.endswith("atlas"):
            page.mouse.move(900 + 200 * math.sin(seconds), 400)
        else:
            time.sleep(0.02)
        if tokens < seconds * TOKENS_PER_SECOND:
            tokens += len(next(pieces).token_ids)
    page.mouse.up()
    pieces.close()
    return 100 * (_cpu_seconds(*pids) - cpu) / seconds, (page.evaluate("frames_") - frames) / seconds


def run(setting: Setting) -> bool:
    folder, results = setting.home / "grid", []
    write_grid(folder, setting.checkpoint, LAYERS, EXPERTS)
    colibrid("add", folder, "--name=grid")
    seconds_to_first_byte(command("colibri-client", "atlas", "grid"))
    with (
        serving(setting, model="grid") as server,
        headless("chromium") as browser,
        colibri_client.load("grid", threads=1) as model,
    ):
        with colibri_client.connect() as daemon:
            pids = (server.pid, daemon.status()["pid"])
        page = browser.new_page(viewport={"width": 1360, "height": 820})
        page.add_init_script(COUNT_FRAMES)
        urls = ["about:blank", *(f"http://127.0.0.1:{server.port}/#/{view}" for view in ("brain", "atlas"))]
        figures = np.array([[_watch(page, url, model, pids) for url in urls] for _ in range(setting.rounds or ROUNDS)])
    for index, title in enumerate(("Brain, flashing", "Atlas, being turned"), 1):
        costs, frames = figures[:, index, 0] - figures[:, 0, 0], figures[:, index, 1]
        results += [median(costs) < CPU_TARGET, median(frames) >= FRAMES_TARGET]
        print(
            f"{title}: server and daemon take {spread(costs)}% of a core more, target {CPU_TARGET} "
            f"{verdict(results[-2])}; {spread(frames)} frames/s, target {FRAMES_TARGET} {verdict(results[-1])}"
        )
    colibrid("stop")
    colibrid("rm", "grid")
    shutil.rmtree(folder)
    return all(results)
