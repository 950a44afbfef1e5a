"""The largest releases' sizes, tensors and types. The sizes are transformers' defaults, or the published configs'."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import sparse_files
from benchmarks.glm import Shape, Stored, as_fp8
from tests.support.shapes import shapes
from tests.support.small_floats import NVFP4_DENOMINATOR

Config = dict[str, Any]

_COMMON = {"tie_word_embeddings": False, "eos_token_id": 0, "max_position_embeddings": 1 << 17, "rms_norm_eps": 1e-6}
_LATENT = _COMMON | {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "n_shared_experts": 1}
_LATENT |= {"moe_intermediate_size": 2048, "num_experts_per_tok": 8, "num_nextn_predict_layers": 1}
_DEEPSEEK_V3 = _LATENT | {"hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61}
_DEEPSEEK_V3 |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
DEEPSEEK_V32 = _DEEPSEEK_V3 | {
    "model_type": "deepseek_v32",
    "vocab_size": 129280,
    "num_attention_heads": 128,
    "n_routed_experts": 256,
    "first_k_dense_replace": 3,
    "index_topk": 2048,
    "index_n_heads": 64,
    "index_head_dim": 128,
}
KIMI_K2 = _DEEPSEEK_V3 | {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "n_routed_experts": 384,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
}
GLM_4_7_FLASH = _LATENT | {
    "model_type": "glm4_moe_lite",
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "first_k_dense_replace": 1,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}
MINIMAX_M2 = _COMMON | {
    "model_type": "minimax_m2",
    "vocab_size": 200064,
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rotary_dim": 64,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}
DEEPSEEK_V4_FLASH = _COMMON | {
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 43,
    "num_nextn_predict_layers": 1,
    "num_hash_layers": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "num_attention_heads": 64,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "hc_mult": 4,
    "swiglu_limit": 10.0,
    "rope_theta": 10000.0,
    "compress_rope_theta": 160000.0,
    "rope_scaling": {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536},
}
GLM_5_3_FLASH = _LATENT | {
    "model_type": "glm5_next_text",
    "vocab_size": 154880,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 45,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 11 + ["linear_attention"],
    "first_k_dense_replace": 3,
    "n_routed_experts": 288,
    "num_attention_heads": 64,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "index_topk": 2048,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_kpool": 4,
    "linear_attn_config": {"num_heads": 64, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
    "hc_mult": 4,
    "swiglu_limit": 10.0,
}
INKLING_2_MINI = _COMMON | {
    "model_type": "inkling2_loop_text",
    "vocab_size": 201024,
    "unpadded_vocab_size": 200058,
    "hidden_size": 2304,
    "intermediate_size": 1152,
    "num_hidden_layers": 24,
    "layer_types": (["hybrid_sliding"] * 5 + ["hybrid"]) * 4,
    "n_layers_per_attn_res_block": 6,
    "loop_config": {"core_start": 6, "core_end": 18, "num_passes": 3, "gate_rank": 64, "is_varloop": False},
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "route_scale": 8.0,
    **dict.fromkeys(("num_attention_heads", "swa_num_attention_heads"), 24),
    **dict.fromkeys(("num_key_value_heads", "swa_num_key_value_heads"), 8),
    **dict.fromkeys(("head_dim", "swa_head_dim"), 128),
    **dict.fromkeys(("sliding_window_size", "rel_extent"), 1024),
    "d_rel": 16,
    "sconv_kernel_size": 4,
    "log_scaling_n_floor": 8192,
    "log_scaling_alpha": 0.1,
    "qk_l2_clip_threshold": 512**0.5,
    "rel_l2_clip_threshold": 8.0,
    "mlp_gate_softcap": 4.0,
    "mlp_up_softcap": 25.0,
    "final_logit_softcapping": 30.0,
}


def _in_bf16(name: str, shape: Shape) -> Stored:
    return {name: ("BF16", shape)}


def _in_fp8(name: str, shape: Shape) -> Stored:
    """Only the layers' large matrices."""
    is_large = ".layers." in name and len(shape) == 2 and min(shape) >= 512
    return as_fp8(name, shape) if is_large else _in_bf16(name, shape)


def _as_deepseek_v4(name: str, shape: Shape) -> Stored:
    scale = name.removesuffix("weight") + "scale"
    if ".experts." in name:
        return {name: ("I8", (shape[0], shape[1] // 2)), scale: ("F8_E8M0", (shape[0], shape[1] // 32))}
    if len(shape) == 2 and min(shape) >= 512 and "." in name.removesuffix(".weight") and "compressor" not in name:
        return {name: ("F8_E4M3", shape), scale: ("F8_E8M0", (shape[0] // 128, shape[1] // 128))}
    return {name: ("I64" if name.endswith("tid2eid") else "BF16", shape)}


def _as_inkling(name: str, shape: Shape) -> Stored:
    """Its last four layers' experts are MXFP8, and the others NVFP4."""
    if ".experts." not in name:
        return _in_bf16(name, shape)
    experts, rows, columns = shape
    if int(name.split(".")[3]) >= 20:
        return {name: ("F8_E4M3", shape), f"{name}_scale": ("U8", (experts, rows, columns // 32))}
    return {
        name: ("U8", (experts, rows, columns // 2)),
        f"{name}_scale": ("F8_E4M3", (experts, rows, columns // 16)),
        f"{name}_amax": ("F32", (experts,)),
        f"{name}_outer_scale_denominator": ("F32", (1,)),
    }


class Release(NamedTuple):
    config: Config
    store: Callable[[str, Shape], Stored]

    def _contents(self, name: str, shape: Shape, random: np.random.Generator) -> bytes:
        if name.endswith("tid2eid"):
            return random.random((shape[0], self.config["n_routed_experts"])).argsort()[:, : shape[1]].tobytes()
        if name.endswith("denominator"):
            return np.float32(NVFP4_DENOMINATOR).tobytes()
        return sparse_files.contents(name, shape, random)

    def write(self, folder: Path, tokenizer: Path) -> None:
        stored: Stored = {}
        for name, shape in shapes(self.config).items():
            stored |= self.store(name, shape)
        sparse_files.write(folder, self.config, stored, tokenizer, self._contents)


RELEASES = {
    "DeepSeek V4 Flash": Release(DEEPSEEK_V4_FLASH, _as_deepseek_v4),
    "GLM-5.3-Flash": Release(GLM_5_3_FLASH, _in_fp8),
    "Inkling 2 Mini": Release(INKLING_2_MINI, _as_inkling),
    "GLM-4.7-Flash": Release(GLM_4_7_FLASH, _in_bf16),
    "MiniMax M2": Release(MINIMAX_M2, _in_fp8),
    "Kimi K2": Release(KIMI_K2, _in_fp8),
    "DeepSeek V3.2": Release(DEEPSEEK_V32, _in_fp8),
}
