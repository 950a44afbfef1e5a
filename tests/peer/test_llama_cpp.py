"""The very same GGUF files, through llama.cpp and through us."""

import ctypes
import inspect
import json
import textwrap
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np
import pytest

from benchmarks.peer_weights import write_quantised
from colibri_client.engine.runner import Runner
from colibri_kernels.quant.encodings import ENCODINGS
from tests.gguf_models.test_families import MODELS, YARN, logits
from tests.kernels.helpers import random_blocks
from tests.real.conftest import granite  # noqa: F401
from tests.support import tiny
from tests.support.gguf_files import write_gguf

pytestmark = pytest.mark.timeout(1200)
TEXTS = (
    "Grüße aus Köln: 1.234,56 €. Ça va? Привет, мир! 你好，世界。こんにちは 안녕 مرحبا नमस्ते ไทย",  # noqa: RUF001
    "👩‍👩‍👧 🙂🙃 🇩🇪   12  345\t\n\n\r\n  I'm HERE'S \x00 \u00a0x ²٣",
    inspect.getsource(textwrap),
)


def peer(path, context=512, **options):
    return closing(
        llama_cpp.Llama(str(path), n_ctx=context, n_batch=context, logits_all=True, verbose=False, **options)
    )


# llama.cpp always truncates YaRN's ramp, though gpt-oss's config says not to.
TRUNCATED_YARN = {"rope_scaling": tiny.GPT_OSS["rope_scaling"] | {"truncate": True}}
# Those that llama.cpp can load. Its OLMoE has no grouped queries, and its indexer needs a power of two.
# Flash-Next meets it in test_converter.py, since the tests' own file has the compress ratios of 0 that it misreads.
_ELSEWHERE = ("glm-odd", "flash-next")
FAMILIES = {name: MODELS[name] for name in MODELS if name not in _ELSEWHERE} | {
    "olmoe": {"model_type": "olmoe", "num_key_value_heads": 4},
    "glm": tiny.GLM | {"index_head_dim": 64},
    # For this family llama.cpp takes mscale to be 1, as the release has it.
    "deepseek-v32": MODELS["deepseek-v32"]
    | {"index_head_dim": 64, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "gpt-oss": MODELS["gpt-oss"] | TRUNCATED_YARN,
    "deepseek-v4": MODELS["deepseek-v4"] | {"index_head_dim": 64, "hc_mult": 4, "num_nextn_predict_layers": 0},
    "glm5-next": MODELS["glm5-next"] | {"index_head_dim": 64},
    # Its DeltaNet's keys and values are of one size.
    **{name: MODELS[name] | {"linear_key_head_dim": 37} for name in ("qwen35", "qwen35-dense", "qwen3-next")},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tiny_model_of_each_family_gives_the_same_logits(sandbox, tmp_path, name):
    path = write_gguf(tiny.write_model(tmp_path / "checkpoint", **FAMILIES[name]), tmp_path / "m.gguf")
    with peer(path, type_k=llama_cpp.GGML_TYPE_F32, type_v=llama_cpp.GGML_TYPE_F32) as theirs:
        theirs.eval(tiny.TOKENS)
        errors = np.abs(theirs.scores[: len(tiny.TOKENS)] - logits(path)).max(axis=1)
    print(f"{name}: median {np.median(errors):.1e}, worst {errors.max():.1e}")
    assert errors.max() < (1e-2 if name == "gemma4" else 1e-4)  # llama.cpp looks GELU up in a float16 table


@pytest.mark.parametrize("name", [name for name, each in ENCODINGS.items() if each.block and each.gguf_type])
def test_any_block_has_the_values_that_llama_cpp_gives_it(name):
    encoding = ENCODINGS[name]
    stored = np.array(random_blocks(encoding, np.zeros((64, 256))))
    expected = np.zeros((64, 256), np.float32)
    library = ctypes.CDLL(str(Path(llama_cpp.__file__).with_name("lib") / "libggml-base.so"))
    library[f"dequantize_row_{encoding.kernels.replace('_k', '_K')}"](
        stored.ctypes, expected.ctypes, ctypes.c_int64(expected.size)
    )
    # Where there is a minimum, its compiler fuses the subtraction.
    np.testing.assert_allclose(
        encoding.decode(stored, expected.shape), expected, 0, 1e-7 if encoding.block.minimum else 0
    )


@pytest.mark.parametrize("quant", ["Q4_K_M", "Q8_0"])
def test_granite_has_the_same_tokens_and_perplexity(sandbox, tmp_path, granite, quant):  # noqa: F811
    write_quantised(granite, path := tmp_path / "granite.gguf", quant)
    (text := tmp_path / "text").write_text(topics["specialnames"])
    ours, losses = json.loads(sandbox.client("eval", path, text, "--windows=8", "--json").stdout), []
    with peer(path) as theirs, closing(Runner(path, None, None, None, None)) as runner:
        for each in (*TEXTS, text.read_text()):
            tokens = theirs.tokenize(each.encode())
            assert runner.tokenizer.encode_raw(each) == tokens
        for window in np.reshape(tokens[: 8 * 512], (8, 512)).tolist():
            theirs.reset()
            theirs.eval(window)
            losses += (-theirs.logits_to_logprobs(theirs.scores[256:511])[np.arange(255), window[257:]]).tolist()
    print(f"{quant}: perplexity {ours['perplexity']:.3f}, llama.cpp {np.exp(np.mean(losses)):.3f}")
    assert ours["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=0.02)
    path.unlink()
