"""The tensors of DeepSeek V4 and Inkling 2, whose releases have their makers' own names, and GLM-5.3's new ones."""


def _prefixed(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def sinkhorn_mixers(config, names=("hc_attn", "hc_ffn")):
    streams = config["hc_mult"]
    shapes = {}
    for name in names:
        gates, scales = (streams, 1) if name == "hc_head" else ((2 + streams) * streams, 3)
        shapes |= _prefixed(
            f"{name}_", {"fn": (gates, streams * config["hidden_size"]), "base": (gates,), "scale": (scales,)}
        )
    return shapes


def kimi_delta_attention(config):
    dim, sizes = config["hidden_size"], config["linear_attn_config"]
    heads, head_dim = sizes["num_heads"], sizes["head_dim"]
    width = heads * head_dim
    shapes = {f"{x}_proj.weight": (width, dim) for x in "qkv"}
    shapes |= {f"{x}_conv1d.weight": (width, 1, sizes["short_conv_kernel_size"]) for x in "qkv"}
    for gate in "fg":
        shapes |= {f"{gate}_a_proj.weight": (head_dim, dim), f"{gate}_b_proj.weight": (width, head_dim)}
    shapes |= {"b_proj.weight": (heads, dim), "o_norm.weight": (head_dim,), "o_proj.weight": (dim, width)}
    return _prefixed("self_attn.", shapes | {"A_log": (heads,), "dt_bias": (width,)})


def _compressor(config, head_dim, ratio, overlaps):
    width = (1 + overlaps) * head_dim
    matrices = dict.fromkeys(("wkv.weight", "wgate.weight"), (width, config["hidden_size"]))
    return _prefixed("compressor.", matrices | {"ape": (ratio, width), "norm.weight": (head_dim,)})


def _compression(config, layer):
    """A layer's ratio, and whether it has an indexer."""
    if "compress_ratios" in config:
        return config["compress_ratios"][layer], config["compress_ratios"][layer] == 4
    kind = config["layer_types"][layer]
    return config["compress_rates"].get(kind, 0), kind == "compressed_sparse_attention"


def _v4_attention(config, layer):
    dim, heads, head_dim, rank = map(config.get, ("hidden_size", "num_attention_heads", "head_dim", "q_lora_rank"))
    low_rank = config["o_groups"] * config["o_lora_rank"]
    shapes = {"wq_a": (rank, dim), "q_norm": (rank,), "wq_b": (heads * head_dim, rank)}
    shapes |= {"wkv": (head_dim, dim), "kv_norm": (head_dim,)}
    shapes |= {"wo_a": (low_rank, heads * head_dim // config["o_groups"]), "wo_b": (dim, low_rank)}
    shapes = {f"{name}.weight": shape for name, shape in shapes.items()} | {"attn_sink": (heads,)}
    ratio, is_indexed = _compression(config, layer)
    if ratio:
        shapes |= _compressor(config, head_dim, ratio, is_indexed)
    if is_indexed:
        index_heads, index_dim = config["index_n_heads"], config["index_head_dim"]
        matrices = {"wq_b.weight": (index_heads * index_dim, rank), "weights_proj.weight": (index_heads, dim)}
        shapes |= _prefixed("indexer.", matrices | _compressor(config, index_dim, ratio, True))
    return _prefixed("attn.", shapes)


def _v4_layer(config, layer):
    dim, hidden, experts = map(config.get, ("hidden_size", "moe_intermediate_size", "n_routed_experts"))
    shapes = {"attn_norm.weight": (dim,), "ffn_norm.weight": (dim,), "ffn.gate.weight": (experts, dim)}
    if layer < config["num_hash_layers"]:
        shapes["ffn.gate.tid2eid"] = (config["vocab_size"], config["num_experts_per_tok"])
    else:
        shapes["ffn.gate.bias"] = (experts,)
    for expert in ("shared_experts", *(f"experts.{index}" for index in range(experts))):
        shapes |= _prefixed(
            f"ffn.{expert}.", {"w1.weight": (hidden, dim), "w3.weight": (hidden, dim), "w2.weight": (dim, hidden)}
        )
    return shapes | _v4_attention(config, layer) | sinkhorn_mixers(config)


def deepseek_v4(config):
    dim, depth = config["hidden_size"], config["num_hidden_layers"]
    ending = {"norm.weight": (dim,)} | sinkhorn_mixers(config, ["hc_head"])
    shapes = dict.fromkeys(("embed.weight", "head.weight"), (config["vocab_size"], dim)) | ending
    for layer in range(depth):
        shapes |= _prefixed(f"layers.{layer}.", _v4_layer(config, layer))
    if config.get("num_nextn_predict_layers"):
        joining = {
            "e_proj.weight": (dim, dim),
            "h_proj.weight": (dim, dim),
            "enorm.weight": (dim,),
            "hnorm.weight": (dim,),
        }
        shapes |= _prefixed("mtp.0.", _v4_layer(config, depth) | joining | ending)
    return shapes


def _inkling_attention(config, is_sliding):
    dim, taps, relative = config["hidden_size"], config["sconv_kernel_size"], config["d_rel"]
    names = ("num_attention_heads", "num_key_value_heads", "head_dim")
    heads, kv_heads, head_dim = (config["swa_" * is_sliding + name] for name in names)
    rows = {
        "wq_du": heads * head_dim,
        "gate_attn": heads * head_dim,
        "wr_du": heads * relative,
        "attn_sink_proj": heads,
    }
    rows |= dict.fromkeys(("wk_dv", "wv_dv"), kv_heads * head_dim)
    shapes = {f"{name}.weight": (count, dim) for name, count in rows.items()}
    shapes |= {"wo_ud.weight": (dim, heads * head_dim), "q_l2_clip.scale": (heads, head_dim)}
    shapes["rel_l2_clip.scale"] = (heads, relative)
    shapes["rel_logits_proj.proj"] = (relative, config["sliding_window_size" if is_sliding else "rel_extent"])
    for x in "kv":
        if is_sliding:
            shapes[f"{x}_sconv.weight"] = (kv_heads * head_dim, 1, taps)
        else:
            shapes |= {
                f"{x}_sconv.static_w": (taps, kv_heads * head_dim),
                f"{x}_sconv.weight_proj": (kv_heads * taps, dim),
            }
    return _prefixed("attn.", shapes)


def inkling(config):
    dim, hidden, experts = map(config.get, ("hidden_size", "intermediate_size", "n_routed_experts"))
    loop, rank = (
        range(config["loop_config"]["core_start"], config["loop_config"]["core_end"]),
        config["loop_config"]["gate_rank"],
    )
    shapes = dict.fromkeys(("embed.weight", "unembed.weight"), (config["vocab_size"], dim))
    shapes |= dict.fromkeys(("embed_norm.weight", "norm.weight", "attn_res.output_query"), (dim,))
    shapes |= {f"middle_cycle_cross_pass_{name}": (2 * len(loop), dim) for name in ("queries", "kv_queries")}
    for layer, kind in enumerate(config["layer_types"]):
        is_sliding = kind == "hybrid_sliding"
        norms = ["attn_norm"] if is_sliding else [f"{x}_input_norm" for x in "qkv"]
        within = {f"{name}.weight": (dim,) for name in (*norms, "mlp_norm")} | _inkling_attention(config, is_sliding)
        within |= {f"{x}_sconv.weight": (dim, 1, config["sconv_kernel_size"]) for x in ("attn", "mlp")}
        within |= {"mlp.gate.weight": (experts, dim), "mlp.gate.bias": (experts,)}
        within |= {
            "mlp.experts.w13_weight": (experts, 2 * hidden, dim),
            "mlp.experts.w2_weight": (experts, dim, hidden),
        }
        for gate in ("attn", "k", "v", "mlp") if layer in loop else ():
            matrices = {"down_weight": (rank, 2 * dim), "gain_weight": (dim, rank), "forget_weight": (dim, rank)}
            within |= _prefixed(f"controllers.{gate}.", matrices)
        shapes |= _prefixed(f"layers.{layer}.", within) | {f"attn_res.mlp_queries.{layer}": (dim,)}
        if layer:
            shapes[f"attn_res.attn_queries.{layer - 1}"] = (dim,) if is_sliding else (3, dim)
    return _prefixed("model.llm.", shapes)
