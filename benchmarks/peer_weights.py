"""Granite's weights as a Q4_0 GGUF, quantised by llama.cpp itself. It is fed token ids, so it has no vocabulary."""

import ctypes
import json
from pathlib import Path

import gguf
import numpy as np

from colibri_kernels.encodings import ENCODINGS
from colibrid.formats.checkpoint import read_checkpoint
from colibrid.formats.manifest import Tensor

SETTINGS = {
    "add_block_count": "num_hidden_layers",
    "add_context_length": "max_position_embeddings",
    "add_embedding_length": "hidden_size",
    "add_feed_forward_length": "intermediate_size",
    "add_head_count": "num_attention_heads",
    "add_head_count_kv": "num_key_value_heads",
    "add_expert_count": "num_local_experts",
    "add_expert_used_count": "num_experts_per_tok",
    "add_vocab_size": "vocab_size",
    "add_rope_freq_base": "rope_theta",
    "add_layer_norm_rms_eps": "rms_norm_eps",
    "add_attention_scale": "attention_multiplier",
    "add_embedding_scale": "embedding_multiplier",
    "add_residual_scale": "residual_multiplier",
    "add_logit_scale": "logits_scaling",
}
LAYER_TENSORS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
}


def _write_f16(checkpoint: Path, target: Path) -> None:
    manifest, config = read_checkpoint(checkpoint), json.loads((checkpoint / "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]

    def values(tensor: Tensor, dtype: type = np.float16) -> np.ndarray:
        stored = np.fromfile(checkpoint / tensor.file, np.uint8, tensor.nbytes, offset=tensor.offset)
        return ENCODINGS[tensor.encoding].decode(stored, tensor.shape).astype(dtype)

    writer = gguf.GGUFWriter(target, "granitemoe")
    for method, key in SETTINGS.items():
        getattr(writer, method)(config[key])
    writer.add_rope_dimension_count(head_dim)
    writer.add_tokenizer_model("none")
    writer.add_tensor("token_embd.weight", values(manifest.dense["model.embed_tokens.weight"]))
    writer.add_tensor("output_norm.weight", values(manifest.dense["model.norm.weight"], np.float32))
    for layer in range(config["num_hidden_layers"]):
        for ours, theirs in LAYER_TENSORS.items():
            tensor = manifest.dense[f"model.layers.{layer}.{ours}.weight"]
            weights = values(tensor, np.float16 if "proj" in ours else np.float32)
            if theirs in ("attn_q", "attn_k"):  # llama.cpp's RoPE pairs neighbouring rows
                weights = weights[np.arange(len(weights)).reshape(-1, 2, head_dim // 2).transpose(0, 2, 1).ravel()]
            writer.add_tensor(f"blk.{layer}.{theirs}.weight", weights)
        for matrix in ("gate", "up", "down"):
            experts = [values(each.matrices[matrix]) for each in manifest.experts if each.layer == layer]
            writer.add_tensor(f"blk.{layer}.ffn_{matrix}_exps.weight", np.stack(experts))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_q4_0(checkpoint: Path, target: Path) -> None:
    from benchmarks.contenders import quiet_llama

    llama, unquantised = quiet_llama(), target.with_suffix(".f16")
    _write_f16(checkpoint, unquantised)
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = llama.LLAMA_FTYPE_MOSTLY_Q4_0
    if llama.llama_model_quantize(bytes(unquantised), bytes(target), ctypes.byref(parameters)):
        raise RuntimeError("llama.cpp could not quantise the model")
    unquantised.unlink()
