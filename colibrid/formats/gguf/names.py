"""What llama.cpp calls each family and its tensors, and what checkpoints call them."""

import re
from collections.abc import Mapping
from typing import NamedTuple


def _weights(**names: str) -> dict[str, str]:
    return {f"{theirs}.weight": f"{ours}.weight" for theirs, ours in names.items()}


def _mlp(suffix: str, ours: str) -> dict[str, str]:
    return {f"ffn_{each}{suffix}.weight": f"{ours}.{each}_proj.weight" for each in ("gate", "up", "down")}


OUTER = _weights(token_embd="model.embed_tokens", output_norm="model.norm", output="lm_head")
EXPERTS = {f"ffn_{each}_exps.weight": f"experts.{each}" for each in ("gate", "up", "gate_up", "down")}
_SINGLE_EXPERT = re.compile(r"ffn_(gate|up|down)\.(\d{1,9})\.weight", re.ASCII)

_BASE = EXPERTS | _weights(attn_norm="input_layernorm", attn_output="self_attn.o_proj", attn_q="self_attn.q_proj")
_PLAIN = _BASE | _weights(attn_k="self_attn.k_proj", attn_v="self_attn.v_proj")
_HEAD_NORMS = _weights(attn_q_norm="self_attn.q_norm", attn_k_norm="self_attn.k_norm")
_MIXTURE = _weights(ffn_norm="post_attention_layernorm", ffn_gate_inp="mlp.gate")
_SIGMOID = {
    **_MIXTURE,
    **_mlp("", "mlp"),
    **_mlp("_shexp", "mlp.shared_experts"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"nextn.{each}.weight": f"{each}.weight" for each in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{each}.weight": f"shared_head.{each}.weight" for each in ("norm", "head")},
}
_LATENT = {
    **_BASE,
    **_SIGMOID,
    **{f"attn_{each}.weight": f"self_attn.{each}_proj.weight" for each in ("q_a", "q_b", "k_b", "v_b", "kv_b")},
    **{f"attn_{each}_norm.weight": f"self_attn.{each}_layernorm.weight" for each in ("q_a", "kv_a")},
    **_weights(attn_kv_a_mqa="self_attn.kv_a_proj_with_mqa"),
}
_INDEXER = {
    "indexer.attn_q_b.weight": "self_attn.indexer.wq_b.weight",
    "indexer.attn_k.weight": "self_attn.indexer.wk.weight",
    "indexer.proj.weight": "self_attn.indexer.weights_proj.weight",
    **{f"indexer.k_norm.{each}": f"self_attn.indexer.k_norm.{each}" for each in ("weight", "bias")},
}
_GLM4 = {
    **_PLAIN,
    **_HEAD_NORMS,
    **_SIGMOID,
    **_weights(post_attention_norm="post_attention_layernorm"),
    **{f"attn_{each}.bias": f"self_attn.{each}_proj.bias" for each in "qkv"},
}
_GEMMA = {
    **_PLAIN,
    **_HEAD_NORMS,
    **_mlp("", "mlp"),
    **_weights(post_attention_norm="post_attention_layernorm", ffn_gate_inp="router.proj"),
    **_weights(ffn_norm="pre_feedforward_layernorm", pre_ffw_norm_2="pre_feedforward_layernorm_2"),
    **{f"post_ffw_norm{end}.weight": f"post_feedforward_layernorm{end}.weight" for end in ("", "_1", "_2")},
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
}


class Architecture(NamedTuple):
    family: str
    layer: Mapping[str, str]  # what follows a layer's number
    outer: Mapping[str, str] = OUTER
    may_split_experts: bool = False  # the first Mixtral files have a tensor for each matrix of each expert

    def our_name(self, name: str) -> str | None:
        match = re.fullmatch(r"blk\.(\d{1,9})\.(.+)", name, re.ASCII)
        if not match:
            return self.outer.get(name)
        if self.may_split_experts and (single := _SINGLE_EXPERT.fullmatch(match[2])):
            return f"model.layers.{int(match[1])}.experts.{single[1]}.{int(single[2])}"
        return f"model.layers.{int(match[1])}.{self.layer[match[2]]}" if match[2] in self.layer else None


ARCHITECTURES = {
    "granitemoe": Architecture(
        "granitemoe", _PLAIN | _MIXTURE | _weights(ffn_gate_inp="block_sparse_moe.router.layer")
    ),
    "llama": Architecture(
        "mixtral", _PLAIN | _MIXTURE | _weights(ffn_gate_inp="block_sparse_moe.gate"), may_split_experts=True
    ),
    "olmoe": Architecture("olmoe", _PLAIN | _HEAD_NORMS | _MIXTURE),
    "qwen3moe": Architecture("qwen3_moe", _PLAIN | _HEAD_NORMS | _MIXTURE),
    "deepseek2": Architecture("deepseek_v3", _LATENT),
    "glm4moe": Architecture("glm4_moe", _GLM4),
    "glm-dsa": Architecture("glm_moe_dsa", _LATENT | _INDEXER),
    "gemma4": Architecture("gemma4_text", _GEMMA, OUTER | _weights(rope_freqs="model.rope_divisors")),
}
