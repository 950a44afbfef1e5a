"""Runs llama.cpp's converter on a tiny checkpoint: `python convert.py LLAMA_CPP PRE_TOKENIZER ARGUMENTS...`."""

import json
import runpy
import sys

_, source, pre_tokenizer, *arguments = sys.argv
sys.path[:0] = [source, f"{source}/gguf-py"]

from conversion.base import ModelBase, TextModel  # noqa: E402
from conversion.deepseek import DeepseekV32Model  # noqa: E402

load_hparams = ModelBase.load_hparams


def with_released_layer_types(*given, **named):
    """transformers renames Flash-Next's sparse layers. The converter would then write a file that llama.cpp dies on."""
    text = json.dumps(load_hparams(*given, **named), default=str)
    return json.loads(text.replace("indexed_attention", "full_attention"))


def without_sentencepiece(_):
    """For a Qwen3, it imports that package only to find that there is no tokenizer.model."""
    raise FileNotFoundError


TextModel._set_vocab_sentencepiece = without_sentencepiece
# These insist on special tokens that the tests' vocabulary lacks.
TextModel._set_vocab_glm = DeepseekV32Model.set_vocab = TextModel._set_vocab_gpt2
ModelBase.load_hparams = staticmethod(with_released_layer_types)
# It knows a tokenizer by a hash of its output, and has never met the tests'.
TextModel.get_vocab_base_pre = lambda *_: pre_tokenizer
sys.argv = ["convert_hf_to_gguf.py", *arguments]
runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
