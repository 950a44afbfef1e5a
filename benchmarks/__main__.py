import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
import huggingface_hub

from benchmarks import (
    api,
    checksums,
    clients,
    cluster,
    compression,
    dashboard,
    drafts,
    drives,
    frontier,
    glm_layers,
    hybrid,
    in_ram,
    kv,
    low_bit,
    profile,
    quality,
    replay,
    scaling,
    skeleton,
    streaming,
    vision,
)
from benchmarks.setting import Setting, colibrid
from colibri_kernels.cpu.backends import choose_backend
from colibrid.common.machine import default_threads

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SUITES = {
    "in-ram": in_ram.run,
    "long": in_ram.run_long,
    "clients": clients.run,
    "profile": profile.run,
    "scaling": scaling.run,
    "gguf": in_ram.run_gguf,
    "qwen3": in_ram.run_qwen3,
    "low-bit": low_bit.run,
    "quality": quality.run,
    "hybrid": hybrid.run,
    "frontier": frontier.run,
    "vision": vision.run,
    "drafts": drafts.run,
    "kv": kv.run,
    "api": api.run,
    "dashboard": dashboard.run,
    "replay": replay.run,
    "drives": drives.run,
    "checksums": checksums.run,
    "compression": compression.run,
    "streaming": streaming.run,
    "streaming-prefill": streaming.run_prefill,
    "small-experts": streaming.run_small_experts,
    "skeleton": skeleton.run,
    "flash-next": skeleton.run_flash_next,
    "releases": skeleton.run_releases,
    "glm-layers": glm_layers.run,
    "cluster": cluster.run,
    "cluster-losses": cluster.run_losses,
}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--rounds", type=click.IntRange(min=1), help="By default, each suite's own number.")
@click.option("--threads", type=click.IntRange(min=1), default=default_threads)
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the converted models in this folder for next time.")
def main(suites: tuple[str, ...], rounds: int | None, threads: int, keep: Path | None) -> None:
    """Run these suites, or all, with a daemon of their own. Exits 1 if a target is missed."""
    checkpoint = Path(huggingface_hub.snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"]))
    with ExitStack() as resources:
        # Not in /tmp, which may be memory.
        home = (keep or Path(resources.enter_context(tempfile.TemporaryDirectory(".bench", dir=".")))).absolute()
        for name in [name for name in os.environ if name.startswith("COLIBRI_") and name != "COLIBRI_SIMD"]:
            del os.environ[name]
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        os.environ |= {"COLIBRI_HOME": str(home), "OPENBLAS_NUM_THREADS": "1"}
        resources.callback(colibrid, "stop")
        colibrid("pull", checkpoint, "--name=granite", "--quant=int4")
        print(f"{threads} threads, {choose_backend().name}. Medians of alternated rounds (lowest to highest)")
        results = []
        for name in suites or SUITES:
            print(f"\n{name}", flush=True)
            colibrid("stop")
            results.append(SUITES[name](Setting(checkpoint, home, threads, rounds)))
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
