"""How llama.cpp writes DeepSeek V4, GLM-5.3 and Inkling 2, for `gguf_files`. `tests/peer` runs its own converter too.

The `gguf` package has no table for these, so each gives the final names of the tensors that are new in it.
"""

import re

import numpy as np
from gguf import GGMLQuantizationType as Type

NAMES = {"deepseek_v4": "deepseek4", "glm5_next_text": "glm5-next", "inkling2_loop_text": "inkling2_loop"}
_V4 = {
    "attn.wq_a": "attn_q_a",
    "attn.wq_b": "attn_q_b",
    "attn.q_norm": "attn_q_a_norm",
    "attn.wkv": "attn_kv",
    "attn.kv_norm": "attn_kv_a_norm",
    "attn.wo_a": "attn_output_a",
    "attn.wo_b": "attn_output_b",
    "attn.attn_sink": "attn_sinks",
    "attn.indexer.wq_b": "indexer.attn_q_b",
    "attn.indexer.weights_proj": "indexer.proj",
    "ffn.gate": "ffn_gate_inp",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}
_V4_MATRICES = {"w1": "gate", "w3": "up", "w2": "down"}
_GLM = {"b_proj": "beta", "o_norm": "norm"} | {f"{x}_{y}_proj": f"{x}_{y}" for x in "fg" for y in "ab"}
_INKLING = {
    "embed": "token_embd",
    "embed_norm": "token_embd_norm",
    "unembed": "output",
    "norm": "output_norm",
    "attn_res.output_query": "output_res_query",
    "attn.wq_du": "attn_q",
    "attn.wk_dv": "attn_k",
    "attn.wv_dv": "attn_v",
    "attn.wo_ud": "attn_output",
    "attn.gate_attn": "attn_gate",
    "attn.wr_du": "attn_rel",
    "attn.attn_sink_proj": "attn_sink_proj",
    "attn_norm": "attn_norm",
    "attn_sconv": "attn_post_conv",
    "mlp_sconv": "ffn_post_conv",
    "mlp_norm": "ffn_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.w2_weight": "ffn_down_exps",
    **{f"attn.{x}_l2_clip.scale": f"attn_{x}_clip" for x in ("q", "rel")},
    **{f"{x}_input_norm": f"attn_{x}_inp_norm" for x in "qkv"},
    **{f"attn.{x}_sconv": f"attn_{x}_conv" for x in "kv"},
    **{f"attn.{x}_sconv.weight_proj": f"attn_{x}_conv_proj" for x in "kv"},
}


def _v4_tensors(weights, config):
    """With its MTP head inside, that head's own final mixer has no name."""
    outer = {"embed.weight": "token_embd", "head.weight": "output", "norm.weight": "output_norm"}
    for name, values in weights.items():
        in_layer = re.fullmatch(r"(layers|mtp)\.(\d+)\.(.+?)(\.weight)?", name)
        if not in_layer:
            yield f"{outer.get(name) or name.replace('hc_head', 'output_hc')}.weight", values
            continue
        block = f"blk.{in_layer[2] if in_layer[1] == 'layers' else config['num_hidden_layers']}"
        part = in_layer[3]
        if expert := re.fullmatch(r"ffn\.experts\.(\d+)\.(w\d)", part):
            each = (name.replace(f"experts.{expert[1]}.", f"experts.{n}.") for n in range(config["n_routed_experts"]))
            if expert[1] == "0":
                yield f"{block}.ffn_{_V4_MATRICES[expert[2]]}_exps.weight", np.stack([weights[x] for x in each])
        elif part.startswith("ffn.shared_experts"):
            yield f"{block}.ffn_{_V4_MATRICES[part[-2:]]}_shexp.weight", values
        elif compressor := re.fullmatch(r"(?:attn\.)?(attn|indexer)\.compressor\.w?(\w+)", part):
            yield f"{block}.{compressor[1]}_compressor_{compressor[2]}.weight", values
        elif part == "ffn.gate.tid2eid":
            yield f"{block}.ffn_gate_tid2eid.weight", (values.astype(np.int32), Type.I32)
        elif part == "ffn.gate.bias":
            yield f"{block}.exp_probs_b.bias", values
        elif part == "e_proj":
            yield f"{block}.nextn.eh_proj.weight", np.hstack([values, weights["mtp.0.h_proj.weight"]])
        elif not part.startswith(("h_proj", "hc_head")):
            yield f"{block}.{_V4.get(part, part)}.weight", values


def _glm_tensors(weights, config):
    for name, values in weights.items():
        block = "blk." + "".join(re.findall(r"layers\.(\d+)", name))
        part = name.removesuffix(".weight").rpartition(".")[2]
        if part.startswith("hc_") or part in ("q_proj", "k_proj", "v_proj"):
            yield f"{block}.{part if 'hc_' in part else f'attn_{part[0]}'}.weight", values
        elif part.startswith("index_kpool"):
            yield f"{block}.indexer_compressor_{part.rpartition('_')[2]}.weight", values
        elif part.endswith("conv1d"):
            yield f"{block}.ssm_conv1d_{part[0]}.weight", values[None]
        elif part in ("A_log", "dt_bias"):
            yield (f"{block}.ssm_a", -np.exp(values)) if part == "A_log" else (f"{block}.ssm_dt.bias", values)
        else:
            yield f"{block}.ssm_{_GLM[part]}.weight" if part in _GLM else name, values


def _inkling_tensors(weights, config):
    for name, values in weights.items():
        layer, part = re.fullmatch(r"model\.llm\.(?:layers\.(\d+)\.)?(.+?)(?:\.weight)?", name).groups()
        block = f"blk.{layer}." if layer else ""
        if query := re.fullmatch(r"attn_res\.(attn|mlp)_queries\.(\d+)", part):
            number, kind = (int(query[2]) + 1, "attn") if query[1] == "attn" else (query[2], "ffn")
            yield f"blk.{number}.{kind}_res_query.weight", values
        elif gate := re.fullmatch(r"controllers\.(\w+)\.(\w+)_weight", part):
            yield f"{block}loop_{ {'attn': 'q', 'mlp': 'ffn'}.get(gate[1], gate[1]) }_ctrl_{gate[2]}.weight", values
        elif part == "middle_cycle_cross_pass_queries":
            pairs = zip(
                *(x.reshape(-1, 2, x.shape[1]) for x in (values, weights[name.replace("s_q", "s_kv_q")])), strict=True
            )
            for number, ((q, mlp), (k, v)) in enumerate(pairs, config["loop_config"]["core_start"]):
                yield f"blk.{number}.loop_msg_query.weight", np.stack([q, k, v, mlp])
        elif part.endswith("w13_weight"):
            yield f"{block}ffn_gate_up_exps.weight", np.concatenate([values[:, ::2], values[:, 1::2]], axis=1)
        elif part.endswith("static_w"):
            yield f"{block}attn_{part[5]}_conv.weight", values[::-1].T
        elif part.endswith("logits_proj.proj"):
            yield f"{block}attn_rel_bias.weight", values.T
        elif part == "mlp.gate.bias":
            yield f"{block}exp_probs_b.bias", values
        elif not part.endswith("kv_queries"):
            yield f"{block}{_INKLING[part]}.weight", values[:, 0] if part.endswith("sconv") else values


def tensors(weights, config):
    convert = {"deepseek_v4": _v4_tensors, "glm5_next_text": _glm_tensors, "inkling2_loop_text": _inkling_tensors}
    return dict(convert[config["model_type"]](weights, config))


def _inkling_metadata(config):
    slides = [kind == "hybrid_sliding" for kind in config["layer_types"]]
    yield "attention.sliding_window_pattern", slides
    for key, name in {"head_count": "num_attention_heads", "head_count_kv": "num_key_value_heads"}.items():
        yield f"attention.{key}", [config["swa_" * is_sliding + name] for is_sliding in slides]
    for key, name in {
        "start": "core_start",
        "end": "core_end",
        "count": "num_passes",
        "gate_rank": "gate_rank",
    }.items():
        yield f"loop.{key}", config["loop_config"][name]
    for key, name in {
        "vocab_size_unpadded": "unpadded_vocab_size",
        "expert_feed_forward_length": "intermediate_size",
        "expert_weights_scale": "route_scale",
        "shortconv.l_cache": "sconv_kernel_size",
        "activation.situ_beta": "mlp_gate_softcap",
        "activation.situ_linear_beta": "mlp_up_softcap",
        "attn_res.block_size": "n_layers_per_attn_res_block",
        "attention.sliding_window": "sliding_window_size",
        "attention.key_length_swa": "swa_head_dim",
        "attention.value_length_swa": "swa_head_dim",
        "attention.relative_length": "d_rel",
        "attention.relative_extent": "rel_extent",
        "attention.qk_clip": "qk_l2_clip_threshold",
        "attention.relative_clip": "rel_l2_clip_threshold",
        "attention.log_scale_floor": "log_scaling_n_floor",
        "attention.log_scale_alpha": "log_scaling_alpha",
    }.items():
        yield key, config[name]


def metadata(config):
    if config["model_type"] == "inkling2_loop_text":
        yield from _inkling_metadata(config)
        return
    has_head = config.get("num_nextn_predict_layers", 0)
    yield from {"hyper_connection.count": config["hc_mult"], "hyper_connection.sinkhorn_iterations": 20}.items()
    yield from {"hyper_connection.epsilon": 1e-6, "expert_shared_count": 1}.items()
    yield "swiglu_clamp_exp", [config["swiglu_limit"]] * (config["num_hidden_layers"] + has_head)
    if sizes := config.get("linear_attn_config"):
        yield "attention.head_count_kv", [int(x != "linear_attention") for x in config["layer_types"]] + [1] * has_head
        yield from {"ssm.conv_kernel": sizes["short_conv_kernel_size"], "kda.head_dim": sizes["head_dim"]}.items()
        yield "kda.gate_lower_bound", sizes["gate_lower_bound"]
        yield "attention.indexer.kpool", config["index_kpool"]
        return
    yield from {
        "expert_gating_func": 4,
        "expert_weights_scale": 1.5,
        "hash_layer_count": config["num_hash_layers"],
    }.items()
    yield from {
        "attention.output_group_count": config["o_groups"],
        "attention.output_lora_rank": config["o_lora_rank"],
    }.items()
    yield "rope.dimension_count", config["qk_rope_head_dim"]
    yield "attention.compress_ratios", config["compress_ratios"]
    yield "attention.compress_rope_freq_base", config["compress_rope_theta"]
