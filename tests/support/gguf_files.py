"""A checkpoint as a GGUF, laid out as llama.cpp does it. The `gguf` package names the tensors and writes the file."""

import json
import re

import gguf
import ml_dtypes  # noqa: F401  (so that NumPy can load bfloat16)
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

from tests.support import gguf_frontier
from tests.support.gguf_hybrids import flash_next_metadata, hybrid_metadata, hybrid_tensors
from tests.support.shapes import HYBRID

ARCHITECTURES = {
    "granitemoe": "granitemoe",
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "mixtral": "llama",
    "olmoe": "olmoe",
    "qwen3_moe": "qwen3moe",
    "deepseek_v3": "deepseek2",
    "deepseek_v32": "glm-dsa",  # The package has no table for it, and its names are these.
    "minimax_m2": "minimax-m2",
    "glm4_moe": "glm4moe",
    "glm_moe_dsa": "glm-dsa",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen4_exp_text": "qwen35moe",  # The package has no table for it, and most of its names are these.
    **dict.fromkeys(gguf_frontier.NAMES, "glm-dsa"),  # likewise for GLM-5.3, and the other two need none
}
OWN_NAMES = {"qwen4_exp_text": "qwen4exp", "deepseek_v32": "deepseek32"} | gguf_frontier.NAMES
KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "vocab_size": "vocab_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "rope.freq_base": "rope_theta",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "nextn_predict_layers": "num_nextn_predict_layers",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.indexer.top_k": "index_topk",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
}


def _particulars(config, family):
    if family in HYBRID:
        yield from hybrid_metadata(config)
    if family == "granitemoe":
        scales = {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
        scales |= {f"{each}_scale": f"{each}_multiplier" for each in ("embedding", "residual")}
        yield from ((key, float(config[name])) for key, name in scales.items())
    if "n_routed_experts" in config:
        yield "expert_gating_func", 2
        yield "expert_weights_norm", config.get("norm_topk_prob", True)
        yield "expert_weights_scale", config.get("routed_scaling_factor", 2.5)
    if family == "gpt_oss":
        yield "expert_feed_forward_length", config["intermediate_size"]
    if family == "minimax_m2":
        yield from {"rope.dimension_count": config["rotary_dim"], "expert_gating_func": 2}.items()
        yield "expert_feed_forward_length", config["intermediate_size"]
    if family == "glm4_moe":
        yield "rope.dimension_count", config["head_dim"] // 2
    if rank := config.get("kv_lora_rank"):
        rotary = config["qk_rope_head_dim"]
        yield from {"attention.key_length": rank + rotary, "attention.value_length": rank}.items()
        yield from {"rope.dimension_count": rotary, "attention.head_count_kv": 1}.items()
        yield "attention.key_length_mla", config["qk_nope_head_dim"] + rotary
        yield "attention.value_length_mla", config["v_head_dim"]
    if kinds := config.get("indexer_types"):
        yield "attention.indexer.types", [kind == "full" for kind in kinds]
    scaling = config.get("rope_scaling") or {}
    if scaling.get("type") == "linear":
        yield from {"rope.scaling.type": "linear", "rope.scaling.factor": scaling["factor"]}.items()
    if scaling.get("type") == "yarn":
        yarn = scaling
        yield from {"rope.scaling.type": "yarn", "rope.scaling.factor": yarn["factor"]}.items()
        yield "rope.scaling.original_context_length", yarn["original_max_position_embeddings"]
        if yarn.get("truncate"):  # as in older files, nothing says that it is false
            yield "rope.scaling.yarn_truncate", True
        if "mscale_all_dim" in yarn:
            yield "rope.scaling.yarn_log_multiplier", yarn["mscale_all_dim"] / 10
    if family in gguf_frontier.NAMES:
        yield from gguf_frontier.metadata(config)
    if family == "gemma4_text":
        yield "attention.sliding_window_pattern", (slides := [x == "sliding_attention" for x in config["layer_types"]])
        counts = (config["num_global_key_value_heads"], config["num_key_value_heads"])
        yield "attention.head_count_kv", [counts[is_sliding] for is_sliding in slides]
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            yield from {key: config["global_head_dim"], f"{key}_swa": config["head_dim"]}.items()
        yield from {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, "embedding_length_per_layer_input": 0}.items()


def _metadata(config, architecture):
    found = {key: config[name] for key, name in KEYS.items() if config.get(name) is not None}
    found["block_count"] = config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)
    if experts := config.get("n_routed_experts") or config.get("num_experts") or config.get("num_local_experts"):
        found["expert_count"] = experts
        found["expert_used_count"] = config.get("top_k_experts") or config["num_experts_per_tok"]
    found["rope.freq_base"] = float(found.get("rope.freq_base", 0))
    return {f"{architecture}.{key}": x for key, x in (found | dict(_particulars(config, config["model_type"]))).items()}


def _vocabulary(folder, size):
    source, settings = (json.loads((folder / f"tokenizer{end}.json").read_text()) for end in ("", "_config"))
    added = {each["content"]: each["id"] for each in source["added_tokens"]}
    texts = {number: text for text, number in (source["model"]["vocab"] | added).items()}
    merges = [each if isinstance(each, str) else " ".join(each) for each in source["model"]["merges"]]
    listed = {
        "model": "gpt2",
        "pre": "refact",
        "tokens": [texts.get(number, f"[PAD{number}]") for number in range(size)],
        "token_type": [3 if texts.get(number) in added else 1 if number in texts else 5 for number in range(size)],
        "merges": merges or ["a b"],  # llama.cpp needs some
        "eos_token_id": added[settings["eos_token"]],
    }
    return {f"tokenizer.ggml.{key}": x for key, x in listed.items()} | {
        "tokenizer.chat_template": settings["chat_template"]
    }


def _llama3_divisors(config):
    scaling, dim = config["rope_scaling"], config["hidden_size"] // config["num_attention_heads"]
    wavelengths = 2 * np.pi * config["rope_theta"] ** (np.arange(0, dim, 2) / dim)
    rotations = scaling["original_max_position_embeddings"] / wavelengths
    return 1 / np.interp(
        rotations, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [1 / scaling["factor"], 1]
    )


def _rearranged(weights, config, is_latent_split):
    """Still by a checkpoint's names, or by final ones where the package's table has none."""
    heads = config["num_attention_heads"]
    family = config["model_type"]
    for name, values in weights.items():
        block = "blk." + "".join(re.findall(r"layers\.(\d+)", name))
        if single := re.fullmatch(r"(.*\.experts\.)(\d+)(\..*)", name):
            if single[2] == "0":
                numbered = (weights.get(f"{single[1]}{number}{single[3]}") for number in range(len(weights)))
                stack = np.stack([each for each in numbered if each is not None])
                yield (
                    f"{single[1][:-1]}{single[3]}".replace("block_sparse_moe", "feed_forward").removeprefix(
                        "model." * (family in ("minimax_m2", "mixtral"))
                    ),
                    stack,
                )
        elif family == "gpt_oss" and ".experts." in name:
            kind = "bias" if name.endswith("bias") else "weight"
            by_row = values if kind == "bias" else values.swapaxes(1, 2)
            parts = {"down": by_row} if "down" in name else {"gate": by_row[:, ::2], "up": by_row[:, 1::2]}
            yield from ((f"{block}.ffn_{part}_exps.{kind}", each) for part, each in parts.items())
        elif family == "gpt_oss" and name.endswith(("sinks", "post_attention_layernorm.weight")):
            yield f"{block}.{'attn_sinks' if 'sinks' in name else 'post_attention_norm'}.weight", values
        elif "input_linear" in name:
            yield from zip(
                (f"{block}.ffn_{x}_exps.weight" for x in ("gate", "up")), np.split(values, 2, 1), strict=True
            )
        elif family in ("granitemoe", "llama", "mixtral") and re.search(r"[qk]_proj", name):
            count = heads if "q_proj" in name else config["num_key_value_heads"]
            yield name, values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        elif "kv_b_proj" in name and is_latent_split:
            keys, rest = np.split(values.reshape(heads, -1, values.shape[1]), [config["qk_nope_head_dim"]], 1)
            yield from ((f"{block}.attn_k_b.weight", keys.swapaxes(1, 2)), (f"{block}.attn_v_b.weight", rest))
        elif name.endswith(("router.scale", "per_expert_scale")):
            yield f"{block}.{'ffn_down_exps' if 'expert' in name else 'ffn_gate_inp'}.scale", values
        else:
            yield (
                name.replace("correction_bias", "correction.bias") + ".weight" * name.endswith(("_proj", "scalar")),
                values,
            )
    if family == "gemma4_text":
        pairs = config["global_head_dim"] // 2
        yield "rope_freqs.weight", np.where(np.arange(pairs) < pairs // 4, 1, 1e30)
    if (config.get("rope_scaling") or {}).get("rope_type") == "llama3":
        yield "rope_freqs.weight", _llama3_divisors(config)


def _encoded(values, encoding):
    if encoding == Type.Q8_1:  # the tests' unsupported type, which the package can't quantise to either
        return np.zeros(gguf.quant_shape_to_byte_shape(values.shape, encoding), np.uint8)
    return gguf.quantize(np.ascontiguousarray(values, np.float32), encoding)


def layout(config, weights, is_latent_split=True, called=None):
    """The file's architecture, its metadata apart from the vocabulary, and its tensors."""
    family = config["model_type"]
    called = called or OWN_NAMES.get(family, ARCHITECTURES[family])
    metadata = _metadata(config, called)
    if family == "qwen4_exp_text":
        metadata |= {f"{called}.{key}": x for key, x in flash_next_metadata(config, weights)}
    if family in HYBRID:
        weights = dict(hybrid_tensors(weights, config))
    if family in gguf_frontier.NAMES:
        weights = gguf_frontier.tensors(weights, config)
    [kind] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == ARCHITECTURES[family]]
    names = gguf.get_tensor_name_map(kind, config["num_hidden_layers"] + 1)
    tensors = {
        names.get_name(name, (".weight", ".bias", ".scale")) or name: values
        for name, values in _rearranged(weights, config, is_latent_split)
    }
    return called, metadata, tensors


def add_metadata(writer, metadata):
    for key, value in metadata.items():
        if isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        elif value is not None:
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            )


def write_gguf(
    folder, path, encoding=Type.F32, metadata=None, edit=None, tensors_per_file=0, is_latent_split=True, called=None
):
    """Returns its first file. Matrices whose rows aren't whole blocks stay in float32, and so do routers.

    `called` is another name for its architecture.
    """
    config = json.loads((folder / "config.json").read_text())
    weights = {name: x for file in sorted(folder.glob("*.safetensors")) for name, x in load_file(file).items()}
    architecture, keys, tensors = layout(config, weights, is_latent_split, called)
    if edit:
        edit(tensors)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_file)
    vocabulary = _vocabulary(folder, config.get("unpadded_vocab_size", config["vocab_size"]))
    add_metadata(writer, keys | vocabulary | (metadata or {}))
    for name, values in tensors.items():
        if isinstance(values, tuple):  # `edit` has encoded it
            writer.add_tensor(name, values[0], raw_dtype=values[1])
            continue
        is_encoded = (
            values.ndim > 1
            and not re.search("gate_inp|bias", name)
            and not values.shape[-1] % gguf.GGML_QUANT_SIZES[encoding][0]
        )
        chosen = encoding if is_encoded else Type.F32
        writer.add_tensor(name, _encoded(values, chosen), raw_dtype=chosen)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
