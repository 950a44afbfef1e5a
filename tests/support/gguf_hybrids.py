"""How llama.cpp writes Qwen3-Next and Qwen3.5, for `gguf_files`. `tests/peer` runs its own converter too."""

import re

import numpy as np

_HEAD = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
_NAMES = {
    "in_proj_qkv": "attn_qkv",
    "in_proj_z": "attn_gate",
    "in_proj_b": "ssm_beta",
    "in_proj_a": "ssm_alpha",
    "in_proj_ba": "ssm_ba",
    "conv1d": "ssm_conv1d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}


def hybrid_metadata(config):
    yield "ssm.conv_kernel", config["linear_conv_kernel_dim"]
    yield "ssm.state_size", config["linear_key_head_dim"]
    yield "ssm.group_count", config["linear_num_key_heads"]
    yield "ssm.time_step_rank", config["linear_num_value_heads"]
    yield "ssm.inner_size", config["linear_num_value_heads"] * config["linear_value_head_dim"]
    head = [False] * config.get("mtp_num_hidden_layers", 0)
    yield "attention.recurrent_layers", [kind == "linear_attention" for kind in config["layer_types"]] + head
    yield "block_count", config["num_hidden_layers"] + len(head)
    yield "nextn_predict_layers", len(head)
    yield "rope.dimension_count", config["head_dim"] // 4
    yield "expert_shared_feed_forward_length", config["shared_expert_intermediate_size"]
    if rope := config.get("rope_parameters"):
        yield from {
            "rope.freq_base": rope["rope_theta"],
            "rope.dimension_sections": [*rope["mrope_section"], 0],
        }.items()


def _tiled(values, config, axis=0, first=0):
    """The value heads, from index `first` on, take the key heads in turn."""
    if config["model_type"] == "qwen3_next":
        return values
    keys, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    order = np.arange(first, values.shape[axis]).reshape(keys, heads // keys, -1).swapaxes(0, 1).ravel()
    return values.take([*range(first), *order], axis)


def _delta_net(name, values, config):
    keys, key_dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
    if name == "A_log":
        yield "ssm_a", _tiled(-np.exp(values), config)
    elif name == "dt_bias":
        yield "ssm_dt.bias", _tiled(values, config)
    elif name == "in_proj_qkvz.weight":
        by_head = values.reshape(keys, -1, values.shape[1])
        parts = np.split(by_head, [key_dim, 2 * key_dim, key_dim + by_head.shape[1] // 2], 1)
        q, k, v, z = (part.reshape(-1, values.shape[1]) for part in parts)
        yield from {"attn_qkv.weight": np.vstack([q, k, v]), "attn_gate.weight": z}.items()
    else:
        name = name.removesuffix(".weight")
        if name != "norm":
            first = 2 * keys * key_dim if name in ("in_proj_qkv", "conv1d") else 0
            values = _tiled(values, config, int(name == "out_proj"), first)
        yield f"{_NAMES[name]}.weight", values[:, 0] if name == "conv1d" else values


def hybrid_tensors(weights, config):
    head = f"model.layers.{config['num_hidden_layers']}."
    for stored_name, stored in weights.items():
        name = stored_name.replace("mtp.layers.0.", head)
        values = stored.astype(np.float32, copy=False)
        if name.startswith("mtp."):
            name = f"blk.{config['num_hidden_layers']}.nextn.{_HEAD[name.split('.')[1]]}.weight"
        block = "blk." + "".join(re.findall(r"layers\.(\d+)", name))
        if ".linear_attn." in name:
            yield from ((f"{block}.{each}", x) for each, x in _delta_net(name.partition("attn.")[2], values, config))
        elif "post_attention_layernorm" in name:
            yield f"{block}.post_attention_norm.weight", values + 1
        elif name.endswith("norm.weight"):
            yield name, values + 1
        else:
            yield name, values[0] if "shared_expert_gate" in name else values
