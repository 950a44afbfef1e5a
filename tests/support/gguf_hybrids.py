"""How llama.cpp writes Qwen3-Next and its successors, for `gguf_files`. `tests/peer` runs its own converter too."""

import re

import numpy as np

_HEAD = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
_MIXERS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "hyper_connection_mixer": "nextn.hc_head",
}
_MIXER_PARTS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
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


def flash_next_metadata(config, weights):
    yield from {"hyper_connection.count": config["hc_count"], "hyper_connection.low_rank": config["hc_lowrank"]}.items()
    for key, name in {"head_count": "n_heads", "key_length": "head_dim", "top_k": "budget"}.items():
        yield f"attention.indexer.{key}", config[f"indexer_{name}"]
    yield "attention.compress_ratios", [0] * config["num_hidden_layers"]  # as in some published files
    yield "ple.layers", [number - 1 for number in config["ple_layer_ids"]]
    yield from ((f"ple.{key}", config[key]) for key in ("ngram_size", "heads_per_ngram", "eos_token_id"))
    yield "ple.conv_kernel", config["ple_conv_kernel_size"]
    for name, values in weights.items():
        if values.dtype == np.int64:
            yield "ple." + name.rpartition(".")[2].replace("ngram_heads", "head"), values
        elif ".shard_" in name:
            yield "embedding_length_per_layer_input", values.shape[1]


def _flash_next(name, values, block, config):
    """Its own tensors, but for the table and the MTP head's projections."""
    module, part = name.split(".")[-3:-1]
    values = values + 1 if "norm" in part else values
    if module in _MIXERS:
        is_final = module == "hyper_connection_mixer" and name.startswith("model.")
        yield f"{'output_hc' if is_final else f'{block}.{_MIXERS[module]}'}_{_MIXER_PARTS[part]}.weight", values
    elif part == "index_qk_proj":
        queries, keys = np.split(values, [-config["indexer_head_dim"]])
        yield from {f"{block}.indexer.q_proj.weight": queries, f"{block}.indexer.k_proj.weight": keys}.items()
    elif module == "indexer":
        yield f"{block}.indexer.{part.replace('layer', '')}.weight", values
    elif module == "ple" and part != "ple_embedding":
        yield f"{block}.ple_{part.removesuffix('_proj')}.weight", values.squeeze()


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
    if shards := [
        values for name, values in sorted(weights.items(), key=lambda x: (len(x[0]), x[0])) if ".shard_" in name
    ]:
        yield "per_layer_token_embd.weight", np.vstack(shards)
    if "mtp.fc_hidden.weight" in weights:
        weights = dict(weights)
        weights["mtp.fc.weight"] = np.hstack([weights.pop(f"mtp.fc_{x}.weight") for x in ("embedding", "hidden")])
    for stored_name, stored in weights.items():
        name = stored_name.replace("mtp.layers.0.", head)
        values = stored.astype(np.float32, copy=False)
        if re.search(r"hyper_connection|\.ple\.|\.indexer\.", name):
            [layer] = re.findall(r"layers\.(\d+)", name) or [config["num_hidden_layers"]]
            yield from _flash_next(name, values, f"blk.{layer}", config)
            continue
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
