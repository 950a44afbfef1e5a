"""Tensors that several families have: what llama.cpp calls them, and what checkpoints do."""


def weights(**names: str) -> dict[str, str]:
    return {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in names.items()}


def mlp(suffix: str, ours: str) -> dict[str, str]:
    return {f"ffn_{each}{suffix}.weight": f"{ours}.{each}_proj.weight" for each in ("gate", "up", "down")}


OUTER = weights(token_embd="model.embed_tokens", output_norm="model.norm", output="lm_head")
EXPERTS = {f"ffn_{each}_exps.weight": f"experts.{each}" for each in ("gate", "up", "gate_up", "down")}

QUERY_AND_OUTPUT = weights(attn_norm="input_layernorm", attn_output="self_attn.o_proj", attn_q="self_attn.q_proj")
ATTENTION = QUERY_AND_OUTPUT | weights(attn_k="self_attn.k_proj", attn_v="self_attn.v_proj")
QKV_BIASES = {f"attn_{each}.bias": f"self_attn.{each}_proj.bias" for each in "qkv"}
QK_NORMS = weights(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
DENSE_MLP = mlp("", "mlp") | weights(ffn_norm="post_attention_layernorm")
MOE = EXPERTS | weights(ffn_norm="post_attention_layernorm", ffn_gate_inp="mlp.gate")
ROPE_DIVISORS = weights(rope_freqs="model.rope_divisors")
MTP = {
    **{f"nextn.{each}.weight": f"{each}.weight" for each in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{each}.weight": f"shared_head.{each}.weight" for each in ("norm", "head")},
}
