"""Embedding models as llama.cpp's own converter writes them."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.embedding.helpers import embed, loaded
from tests.embedding.test_gguf import embeddings_of
from tests.peer.test_converter import convert, source  # noqa: F401
from tests.real.test_embeddings import MINILM, MS_MARCO, TEXTS, download
from tests.support import encoders


def convert_real(source, name, path, kind):  # noqa: F811
    command = [sys.executable, Path(source, "convert_hf_to_gguf.py"), download(name), "--outfile", path]
    subprocess.run([*command, "--outtype", kind], check=True, capture_output=True)
    return path


def test_minilm(sandbox, tmp_path, source):  # noqa: F811
    results = []
    files = [convert_real(source, MINILM, tmp_path / f"{kind}.gguf", kind) for kind in ("f32", "q8_0")]
    for model in (download(MINILM), *files):
        with loaded(model) as runner:
            results.append(embed(runner, TEXTS))
    original, exact, rounded = results
    np.testing.assert_allclose(exact, original, atol=1e-6)
    assert (rounded * original).sum(axis=1).min() > 0.995


def test_ms_marco_is_refused(sandbox, tmp_path, source):  # noqa: F811
    path = convert_real(source, MS_MARCO, tmp_path / "m.gguf", "f32")
    assert "is a reranker" in sandbox.colibrid("add", path, code=1).stderr


def test_a_tiny_qwen3(sandbox, tmp_path, source):  # noqa: F811
    folder = encoders.write_qwen3(tmp_path / "checkpoint", vocab_size=260)  # transformers adds a token to a Qwen's
    path = convert(source, folder, "Qwen3ForCausalLM", tmp_path / "m.gguf")
    np.testing.assert_allclose(embeddings_of(path), embeddings_of(folder), atol=1e-6)
