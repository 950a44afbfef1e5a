"""The tensors that each family's published checkpoints hold, and their shapes."""

import itertools
import math

from tests.support import frontier_shapes

DENSE = ("llama", "qwen2", "qwen3", "qwen3_5_text")
HYBRID = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text")
SIGMOID = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm5_next_text", "glm_moe_dsa", "kimi_k2")


def _weights(shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _mlp(prefix, hidden, dim, names=("gate_proj", "up_proj", "down_proj")):
    shapes = [(hidden, dim), (hidden, dim), (dim, hidden)]
    return _weights({f"{prefix}.{name}": shape for name, shape in zip(names, shapes, strict=True)})


def _is_dense(config, layer):
    if config["model_type"] in DENSE:
        return True
    return layer < config.get("first_k_dense_replace", 0) or layer in config.get("mlp_only_layers", [])


def _feed_forward(config, layer):
    family, dim = config["model_type"], config["hidden_size"]
    if _is_dense(config, layer):
        return _mlp("mlp", config["intermediate_size"], dim)
    experts = config.get("n_routed_experts") or config.get("num_experts") or config["num_local_experts"]
    hidden = config.get("moe_intermediate_size", config["intermediate_size"])
    if family == "gemma4_text":
        norms = ["pre_feedforward_layernorm", "pre_feedforward_layernorm_2"]
        norms += [f"post_feedforward_layernorm{suffix}" for suffix in ("", "_1", "_2")]
        return {
            **_mlp("mlp", config["intermediate_size"], dim),
            **_weights({"router.proj": (experts, dim), **dict.fromkeys(norms, (dim,))}),
            "router.scale": (dim,),
            "router.per_expert_scale": (experts,),
            "layer_scalar": (1,),
            "experts.gate_up_proj": (experts, 2 * hidden, dim),
            "experts.down_proj": (experts, dim, hidden),
        }
    if family == "gpt_oss":  # as transformers saves it: unquantised, and transposed
        return {
            "mlp.router.weight": (experts, dim),
            "mlp.router.bias": (experts,),
            "mlp.experts.gate_up_proj": (experts, dim, 2 * hidden),
            "mlp.experts.down_proj": (experts, hidden, dim),
            "mlp.experts.gate_up_proj_bias": (experts, 2 * hidden),
            "mlp.experts.down_proj_bias": (experts, dim),
        }
    if family in HYBRID:
        shapes = _weights({"mlp.gate": (experts, dim), "mlp.shared_expert_gate": (1, dim)})
        shapes |= _mlp("mlp.shared_expert", config["shared_expert_intermediate_size"], dim)
        if family == "qwen3_next" or layer == config["num_hidden_layers"]:  # as Qwen3.5 has its MTP head's
            return shapes | {k: x for n in range(experts) for k, x in _mlp(f"mlp.experts.{n}", hidden, dim).items()}
        stacks = {"gate_up_proj": (experts, 2 * hidden, dim), "down_proj": (experts, dim, hidden)}
        return shapes | {f"mlp.experts.{name}": shape for name, shape in stacks.items()}
    if family not in ("minimax_m2", "mixtral", "olmoe", "qwen3_moe", *SIGMOID):
        return {
            "block_sparse_moe.router.layer.weight": (experts, dim),
            "block_sparse_moe.input_linear.weight": (experts, 2 * hidden, dim),
            "block_sparse_moe.output_linear.weight": (experts, dim, hidden),
        }
    block, *names = ("block_sparse_moe", ("w1", "w3", "w2")) if family in ("minimax_m2", "mixtral") else ("mlp",)
    shapes = {f"{block}.gate.weight": (experts, dim)}
    for index in range(experts):
        shapes |= _mlp(f"{block}.experts.{index}", hidden, dim, *names)
    if family == "minimax_m2":
        shapes["block_sparse_moe.e_score_correction_bias"] = (experts,)
    if family in SIGMOID:
        shapes |= {"mlp.gate.e_score_correction_bias": (experts,)}
        shapes |= _mlp("mlp.shared_experts", hidden * config["n_shared_experts"], dim)
    return shapes


def _latent_attention(config, layer):
    dim, heads, query_rank, rank = map(
        config.get, ("hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank")
    )
    plain, rotary, value = map(config.get, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    shapes = {
        "kv_a_proj_with_mqa": (rank + rotary, dim),
        "kv_a_layernorm": (rank,),
        "kv_b_proj": (heads * (plain + value), rank),
        "o_proj": (dim, heads * value),
        "q_b_proj" if query_rank else "q_proj": (heads * (plain + rotary), query_rank or dim),
    }
    if query_rank:
        shapes |= {"q_a_proj": (query_rank, dim), "q_a_layernorm": (query_rank,)}
    if "index_topk" not in config or (config.get("indexer_types") or [])[layer : layer + 1] == ["shared"]:
        return _weights(shapes)
    index_heads, index_dim = config["index_n_heads"], config["index_head_dim"]
    shapes |= {
        "indexer.wq_b": (index_heads * index_dim, query_rank),
        "indexer.wk": (index_dim, dim),
        "indexer.k_norm": (index_dim,),
        "indexer.weights_proj": (index_heads, dim),
    }
    shapes = _weights(shapes) | {"indexer.k_norm.bias": (index_dim,)}
    if pool := config.get("index_kpool"):
        shapes |= {
            "indexer.index_kpool_compress_ape": (pool, index_dim),
            "indexer.index_kpool_compress_gate": (index_dim, dim),
        }
    return shapes


def _attention(config, layer):
    family, dim, kv_heads = config["model_type"], config["hidden_size"], config["num_key_value_heads"]
    head_dim = config.get("head_dim", dim // config["num_attention_heads"])
    if is_global := family == "gemma4_text" and config["layer_types"][layer] == "full_attention":
        head_dim, kv_heads = config["global_head_dim"], config["num_global_key_value_heads"]
    widths = {"q": head_dim * config["num_attention_heads"], "k": head_dim * kv_heads, "v": head_dim * kv_heads}
    shapes = {f"{x}_proj": (width, dim) for x, width in widths.items() if not (is_global and x == "v")}
    shapes["o_proj"] = (dim, widths["q"])
    if family in HYBRID:
        shapes["q_proj"] = (2 * widths["q"], dim)
    if family in ("minimax_m2", "olmoe", "qwen3", "qwen3_moe", "gemma4_text", *HYBRID) or config.get("use_qk_norm"):
        shapes |= {f"{x}_norm": (widths[x] if family in ("minimax_m2", "olmoe") else head_dim,) for x in "qk"}
    has_bias = family == "qwen2" or config.get("attention_bias")
    if family == "qwen4_exp_text":
        index_dim = config["indexer_head_dim"]
        shapes["indexer.index_qk_proj"] = ((config["indexer_n_heads"] + 1) * index_dim, dim)
        shapes |= {f"indexer.{x}_layernorm": (index_dim,) for x in "qk"}
    biases = {f"{x}_proj.bias": (width,) for x, width in widths.items() if has_bias}
    if family == "gpt_oss":
        biases |= {"o_proj.bias": (dim,), "sinks": (config["num_attention_heads"],)}
    return _weights(shapes) | biases


def _delta_net(config):
    dim, heads = config["hidden_size"], config["linear_num_value_heads"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = heads * config["linear_value_head_dim"]
    if config["model_type"] == "qwen3_next":
        rows = {"qkvz": 2 * keys + 2 * values, "ba": 2 * heads}
    else:
        rows = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    shapes = {f"in_proj_{name}": (count, dim) for name, count in rows.items()}
    shapes |= {"conv1d": (2 * keys + values, 1, config["linear_conv_kernel_dim"]), "out_proj": (dim, values)}
    return _weights(shapes | {"norm": (config["linear_value_head_dim"],)}) | {"A_log": (heads,), "dt_bias": (heads,)}


def _mixer(config, layer):
    if config.get("layer_types", [])[layer : layer + 1] == ["linear_attention"]:
        if "linear_attn_config" in config:
            return frontier_shapes.kimi_delta_attention(config)
        return {f"linear_attn.{name}": shape for name, shape in _delta_net(config).items()}
    attention = (_latent_attention if "kv_lora_rank" in config else _attention)(config, layer)
    return {f"self_attn.{name}": shape for name, shape in attention.items()}


def _stream_mixer(name, config, has_gates=True):
    width, rank = config["hc_count"] * config["hidden_size"], config["hc_lowrank"]
    shapes = {"hc_norm": (width,), "input_mix_weight_down": (rank, width), "input_mix_weight_up": (width, rank)}
    shapes |= {"block_inject_weight": (config["hc_count"], width)} if has_gates else {}
    return _weights({f"{name}.{part}": shape for part, shape in shapes.items()})


def ngram_ranges(config, layer):
    """Each head's first row and its number of rows, which is the next prime."""
    heads = (config["ngram_size"] - 1) * config["heads_per_ngram"]
    numbers = itertools.count(config["ngram_vocab_size_base"])
    primes = (n for n in numbers if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))
    skipped = config["ple_layer_ids"].index(layer + 1) * heads
    counts = list(itertools.islice(primes, skipped, skipped + heads))
    return [0, *itertools.accumulate(counts[:-1])], counts


def _ngrams(config, layer):
    dim, embedded = config["hidden_size"], config["ple_embed_dim"]
    width, (_, counts) = config["hc_count"] * dim, ngram_ranges(config, layer)
    shapes = {"key_proj": (width, embedded), "value_proj": (dim, embedded)}
    shapes |= {f"norm_{name}": (width,) for name in ("key", "query", "conv")}
    shapes["conv1d"] = (width, 1, config["ple_conv_kernel_size"])
    rows, parts = -(-sum(counts) // 128) * 128, config["split_ngram_parts"]
    for part, first in enumerate(range(0, rows, step := -(-rows // parts))):
        shapes[f"ple_embedding.ngram_embedding.shard_{part}"] = (min(step, rows - first), embedded // len(counts))
    constants = {f"ngram_heads_{name}": (len(counts),) for name in ("offsets", "vocab_sizes")}
    constants["layer_multipliers"] = (config["ngram_size"],)
    shapes = _weights(shapes) | {f"ple_embedding.{name}": shape for name, shape in constants.items()}
    return {f"ple.{name}": shape for name, shape in shapes.items()}


def _with_streams(named, config):
    """Flash-Next has mixers in place of Qwen3.5's norms."""
    dim = config["hidden_size"]
    mixers = {"input_layernorm": "attn_hyper_connection", "post_attention_layernorm": "mlp_hyper_connection"}
    for name, shape in named.items():
        owner, _, module = name.removesuffix(".weight").rpartition(".")
        if module in mixers:
            yield from _stream_mixer(f"{owner}.{mixers[module]}", config).items()
        elif name in ("model.norm.weight", "mtp.norm.weight"):
            yield from _stream_mixer(f"{owner}.hyper_connection_mixer", config, has_gates=False).items()
        elif name == "mtp.fc.weight":
            yield from _weights({"mtp.fc_embedding": (dim, dim), "mtp.fc_hidden": (dim, dim)}).items()
        else:
            yield name, (config["hc_count"] * dim,) if module == "pre_fc_norm_hidden" else shape
    for number in config["ple_layer_ids"]:
        yield from ((f"model.layers.{number - 1}.{name}", x) for name, x in _ngrams(config, number - 1).items())


def shapes(config):
    if config["model_type"] == "deepseek_v4":
        return frontier_shapes.deepseek_v4(config)
    if config["model_type"] == "inkling2_loop_text":
        return frontier_shapes.inkling(config)
    dim, depth = config["hidden_size"], config["num_hidden_layers"]
    named = _weights({"model.embed_tokens": (config["vocab_size"], dim), "model.norm": (dim,)})
    for layer in range(depth + config.get("num_nextn_predict_layers", 0) + config.get("mtp_num_hidden_layers", 0)):
        within = _weights({"input_layernorm": (dim,), "post_attention_layernorm": (dim,)})
        within |= _mixer(config, layer) | _feed_forward(config, layer)
        if "hc_mult" in config and layer < depth:
            within |= frontier_shapes.sinkhorn_mixers(config)
        prefix = f"model.layers.{layer}"
        if layer == depth and config["model_type"] in HYBRID:
            norms = dict.fromkeys(("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"), (dim,))
            named |= _weights(norms | {"mtp.fc": (dim, 2 * dim)})
            prefix = "mtp.layers.0"
        elif layer == depth:
            within |= _weights(
                {"enorm": (dim,), "hnorm": (dim,), "shared_head.norm": (dim,), "eh_proj": (dim, 2 * dim)}
            )
        named |= {f"{prefix}.{name}": shape for name, shape in within.items()}
    if "hc_count" in config:
        named = dict(_with_streams(named, config))
    return named if config["tie_word_embeddings"] else named | {"lm_head.weight": (config["vocab_size"], dim)}
