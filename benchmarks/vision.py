"""Vision towers of the released sizes, with random weights: from a 1,024 by 1,024 image to its embeddings."""

import ctypes
import functools
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type

from benchmarks.contenders import peer_model, quiet_llama
from benchmarks.setting import Setting, colibrid, own_process, require_agreement, spread, verdict
from tests.support import towers

ROUNDS, SIDE, WIDTH, TARGET = 3, 1024, 2048, 1.0
_SHARED = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
TOWERS = {
    "qwen3.5": _SHARED | {"depth": 27, "num_heads": 16, "num_position_embeddings": 2304},
    "gemma4": _SHARED
    | {"num_hidden_layers": 27, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72}
    | {"position_embedding_size": 10240},
}
_GEMMA_TOKENS = 280

Timed = tuple[float, np.ndarray]


def _timed(encode: Callable[[], np.ndarray]) -> Timed:
    started = time.perf_counter()
    embeddings = encode()
    return time.perf_counter() - started, embeddings


@functools.cache
def _our_runner(model: Path, threads: int) -> Any:
    from colibri_client.engine.runner import Runner

    return Runner(model, None, None, threads, None)


def time_ours(model: Path, threads: int, side: int) -> Timed:
    """All that a prompt waits for: decoding the file twice, attaching the tower, and recording its pass."""
    runner = _our_runner(model, threads)
    runner.vision.max_tokens = None if side == SIDE else 16
    message = {"role": "user", "content": "", "images": [towers.png(side, side)]}
    return _timed(lambda: runner.vision.embed(runner.encode_chat([message]).images, WIDTH, None, None)[0])


@functools.cache
def _torch_model(folder: Path, dtype: str) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, attn_implementation="sdpa")


def time_torch(folder: Path, dtype: str, threads: int, side: int) -> Timed:
    import torch

    from tests.real.reference import image_processor

    torch.set_num_threads(threads)
    model, processor, picture = _torch_model(folder, dtype), image_processor(folder), towers.picture(side, side)

    def encode() -> np.ndarray:
        inputs = processor([picture], return_tensors="pt")
        inputs.pop("num_soft_tokens_per_image", None)
        with torch.inference_mode():
            return model.model.get_image_features(**inputs).pooler_output[0].float().numpy()

    return _timed(encode)


@functools.cache
def _peer_tower(model: Path, threads: int, flash_attention: bool) -> Any:
    from llama_cpp import mtmd_cpp as mtmd

    mtmd.mtmd_log_set(quiet_llama()._logger.llama_log_callback, None)
    parameters = mtmd.mtmd_context_params_default()
    parameters.use_gpu = parameters.warmup = False
    parameters.n_threads, parameters.flash_attn_type = threads, int(flash_attention)
    if "gemma" in str(model.parent.parent.name):  # By default it takes more than the makers' processor does.
        parameters.image_max_tokens = _GEMMA_TOKENS
    return mtmd.mtmd_init_from_file(bytes(model.with_name("mmproj.gguf")), peer_model(model, False), parameters)


def time_llama(model: Path, flash_attention: bool, threads: int, side: int) -> Timed:
    from llama_cpp import mtmd_cpp as mtmd

    tower = _peer_tower(model, threads, flash_attention)
    pixels = np.ascontiguousarray(towers.picture(side, side))
    marker = mtmd.mtmd_default_marker()

    def encode() -> np.ndarray:
        bitmap = mtmd.mtmd_bitmap_init(side, side, pixels.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
        chunks = mtmd.mtmd_input_chunks_init()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        if mtmd.mtmd_tokenize(tower, chunks, ctypes.byref(text), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1):
            raise RuntimeError("llama.cpp refuses the image")
        image = mtmd.mtmd_input_chunks_get(chunks, 1)  # between the tokens that open and close it
        if mtmd.mtmd_encode_chunk(tower, image):
            raise RuntimeError("llama.cpp can't encode the image")
        shape = (mtmd.mtmd_input_chunk_get_n_tokens(image), WIDTH)
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(tower), shape).copy()

    return _timed(encode)


def _has_bfloat16_products() -> bool:
    """Without them, PyTorch is several times slower in that type."""
    return any(flag in Path("/proc/cpuinfo").read_text().split() for flag in ("avx512_bf16", "amx_bf16", "bf16"))


def write_files(folder: Path, name: str) -> dict[str, Path]:
    """One tower, beside a text model that only has its width."""
    sizes, text = TOWERS[name], {"hidden_size": WIDTH, "linear_key_head_dim": 37}
    files = {"BF16": folder / "checkpoint"} | {each: folder / each / "model.gguf" for each in ("F16", "Q8_0")}
    if not files["Q8_0"].exists():
        towers.write_model(files["BF16"], name, dtype=ml_dtypes.bfloat16, tower_sizes=sizes, **text)
        for each in ("F16", "Q8_0"):
            towers.write_mmproj(
                folder / each / "mmproj.gguf", name, encoding=Type[each], tower_sizes=sizes, width=WIDTH
            )
            towers.write_text_gguf(files[each], name, text)
    return files


def _compare(setting: Setting, name: str, files: dict[str, Path]) -> bool:
    dtypes = ["float32", *(["bfloat16"] if _has_bfloat16_products() else [])]
    contenders: dict[str, tuple[Any, ...]] = {f"ours, {each}": (time_ours, path) for each, path in files.items()}
    contenders |= {f"PyTorch, {each}": (time_torch, files["BF16"], each) for each in dtypes}
    for each in ("F16", "Q8_0"):
        contenders[f"llama.cpp, {each}"] = (time_llama, files[each], False)
        contenders[f"llama.cpp, {each} with flash attention"] = (time_llama, files[each], True)
    seconds = defaultdict(list)
    for round_ in range(setting.rounds or ROUNDS):
        embeddings = {}
        for contender, arguments in [*contenders.items()][:: -1 if round_ % 2 else 1]:
            with ExitStack() as resources:  # All of them would not fit in memory at once.
                call = own_process(resources)
                if arguments[0] is time_ours:  # The others load their weights before their clocks start.
                    call(*arguments, setting.threads, 64)
                taken, embeddings[contender] = call(*arguments, setting.threads, SIDE)
            seconds[contender].append(taken)
        for each in embeddings.values():
            require_agreement(embeddings["ours, BF16"].ravel(), each.ravel())
        for slower in [x for x in contenders if x.startswith("llama") and seconds[x][0] > _best(seconds, x)[0]]:
            del contenders[slower]
    for contender in contenders:
        print(f"  {name}, {contender}: {spread(seconds[contender])} s")
    results = []
    for each in files:
        peer = "PyTorch" if each == "BF16" else f"llama.cpp, {each}"
        ratios = np.divide(_best(seconds, peer), seconds[f"ours, {each}"])
        results.append(median(ratios) >= TARGET)
        print(f"  {name}, {each}: {spread(ratios)} times {peer}'s speed, target {TARGET} {verdict(results[-1])}")
    return all(results)


def _best(seconds: dict[str, list[float]], peer: str) -> list[float]:
    """The times of a peer's setting that was fastest in the first round."""
    return min(
        (times for name, times in seconds.items() if name.startswith(peer.partition(" with")[0])), key=lambda x: x[0]
    )


def run(setting: Setting) -> bool:
    results = []
    for name in TOWERS:
        folder = setting.home / f"{name} tower"
        files = write_files(folder, name)
        results.append(_compare(setting, name, files))
        for path in files.values():
            colibrid("rm", path)
        shutil.rmtree(folder)
    return all(results)
