"""Tiny checkpoints, Granites unless told otherwise, with seeded weights and one token for each byte."""

import json
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

CONTROLS = ["<|end|>", "<|role|>", "<|text|>"]
END, ROLE, TEXT = range(256, 259)
TEMPLATE = (
    "{% for message in messages %}<|role|>{{ message.role }}<|text|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant<|text|>{% endif %}"
)
CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 1024,
    "rope_theta": 5000.0,
    "rms_norm_eps": 1e-5,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 2.0,
    "tie_word_embeddings": False,
    "eos_token_id": END,
}
# No size is a multiple of a vector, a panel or a group.
ODD = {
    "hidden_size": 42,
    "intermediate_size": 23,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "num_local_experts": 5,
    "num_experts_per_tok": 3,
    "tie_word_embeddings": True,
}
# Float32 experts of 960 KiB: two to a slab, so the smallest cache is a quarter of one layer.
WIDE = {"intermediate_size": 1280}
QWEN3 = {"model_type": "qwen3_moe", "moe_intermediate_size": 40}
# The models whose logits are recorded from transformers.
REFERENCES = {
    "f32": {"dtype": np.float32},
    "bf16": {"dtype": ml_dtypes.bfloat16, "shards": 3},
    "odd-f16": {"dtype": np.float16, **ODD},
    "mixtral": {"model_type": "mixtral", "head_dim": 24, "shards": 2},
    "olmoe": {"model_type": "olmoe", "dtype": ml_dtypes.bfloat16, **ODD},
    "qwen3": {**QWEN3, "head_dim": 18, "norm_topk_prob": True},
    "qwen3-unnormalised": {**QWEN3, "num_local_experts": None, "num_experts": 20},
}
# Past one span of the attention's softmax.
TOKENS = np.random.RandomState(1).randint(0, 259, 300).tolist()
RECORDED_POSITIONS = [*range(4), *range(30, 300, 32), 255, 256, 299]
RECORDED_LOGITS = Path(__file__).parents[1] / "data/reference_logits.npz"


def _mixture_shapes(config):
    family, dim, experts = (
        config["model_type"],
        config["hidden_size"],
        config.get("num_experts", config["num_local_experts"]),
    )
    hidden = config.get("moe_intermediate_size", config["intermediate_size"])
    if family not in ("mixtral", "olmoe", "qwen3_moe"):
        return {
            "block_sparse_moe.router.layer": (experts, dim),
            "block_sparse_moe.input_linear": (experts, 2 * hidden, dim),
            "block_sparse_moe.output_linear": (experts, dim, hidden),
        }
    block, *names = (
        ("block_sparse_moe", "w1", "w3", "w2") if family == "mixtral" else ("mlp", "gate_proj", "up_proj", "down_proj")
    )
    matrices = dict(zip(names, [(hidden, dim), (hidden, dim), (dim, hidden)], strict=True))
    each = {f"{block}.experts.{index}.{name}": shape for index in range(experts) for name, shape in matrices.items()}
    return {f"{block}.gate": (experts, dim), **each}


def shapes(config):
    dim = config["hidden_size"]
    head_dim = config.get("head_dim", dim // config["num_attention_heads"])
    query_dim, kv_dim = head_dim * config["num_attention_heads"], head_dim * config["num_key_value_heads"]
    normed = {"olmoe": {"q": query_dim, "k": kv_dim}, "qwen3_moe": {"q": head_dim, "k": head_dim}}
    layer = {
        "input_layernorm": (dim,),
        "post_attention_layernorm": (dim,),
        "self_attn.q_proj": (query_dim, dim),
        "self_attn.k_proj": (kv_dim, dim),
        "self_attn.v_proj": (kv_dim, dim),
        "self_attn.o_proj": (dim, query_dim),
        **{f"self_attn.{x}_norm": (width,) for x, width in normed.get(config["model_type"], {}).items()},
        **_mixture_shapes(config),
    }
    named = {"model.embed_tokens": (config["vocab_size"], dim), "model.norm": (dim,)}
    for index in range(config["num_hidden_layers"]):
        named |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    if not config["tie_word_embeddings"]:
        named["lm_head"] = (config["vocab_size"], dim)
    return {f"{name}.weight": shape for name, shape in named.items()}


def tensors(config, seed=0, dtype=np.float32):
    random = np.random.RandomState(seed)  # NumPy promises never to change this stream
    made = {}
    for name, shape in shapes(config).items():
        values = random.standard_normal(shape)
        values = 1 + values / 4 if len(shape) == 1 else values / shape[-1] ** 0.5
        made[name] = values.astype(np.float32).astype(dtype)
    return made


def tokenizer_json():
    """Byte b is token b. The alphabet is the byte-level one: printable bytes stand for themselves."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    vocabulary = {chr(byte if byte in printable else next(spare)): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    return tokenizer.to_str()


def documents(**changes):
    return {
        "config.json": json.dumps(
            {key: value for key, value in (CONFIG | changes).items() if value is not None}, indent=1
        ),
        "tokenizer.json": tokenizer_json(),
        "tokenizer_config.json": json.dumps({"eos_token": CONTROLS[0], "chat_template": TEMPLATE}),
    }


def write_model(folder, seed=0, dtype=np.float32, shards=1, edit=None, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in documents(**changes).items():
        (folder / name).write_text(text)
    weights = tensors(CONFIG | changes, seed, dtype)
    if edit:
        edit(weights)
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    places = {name: files[n % shards] if shards > 1 else "model.safetensors" for n, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == file}, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def write_parrot(folder, script, **changes):
    """A model that answers any chat with the distinct tokens of `script`: each token's logits point at the next."""

    def edit(weights):
        for name, values in weights.items():
            values[...] = name.endswith("norm.weight")
        for step, (token, following) in enumerate(zip([TEXT, *script], script, strict=False)):
            weights["model.embed_tokens.weight"][token, step] = 1
            weights["lm_head.weight"][following, step] = 20

    return write_model(folder, edit=edit, **changes)


def flip_byte(path, offset):
    """As a drive that decays would: the file's time stays."""
    before = path.stat()
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
