"""Runs llama.cpp's converter on a tiny checkpoint: `python convert.py LLAMA_CPP PRE_TOKENIZER ARGUMENTS...`."""

import runpy
import sys

_, source, pre_tokenizer, *arguments = sys.argv
sys.path[:0] = [source, f"{source}/gguf-py"]

from conversion.base import TextModel  # noqa: E402

# It knows a tokenizer by a hash of its output, and has never met the tests'.
TextModel.get_vocab_base_pre = lambda *_: pre_tokenizer
sys.argv = ["convert_hf_to_gguf.py", *arguments]
runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
