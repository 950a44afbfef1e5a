"""A model of Granite's family and vocabulary, with any grid of tiny random experts."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

DIM = 32


def write_grid(folder: Path, checkpoint: Path, layers: int, experts: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "num_local_experts": experts, "hidden_size": DIM, "intermediate_size": DIM}
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 1, "num_key_value_heads": 1}))
    layer = {f"self_attn.{x}_proj": (DIM, DIM) for x in "qkvo"} | {
        "input_layernorm": (DIM,),
        "post_attention_layernorm": (DIM,),
        "block_sparse_moe.router.layer": (experts, DIM),
        "block_sparse_moe.input_linear": (experts, 2 * DIM, DIM),
        "block_sparse_moe.output_linear": (experts, DIM, DIM),
    }
    shapes = {f"layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (config["vocab_size"], DIM), "norm": (DIM,)}
    random = np.random.default_rng(0)
    tensors = {f"model.{name}.weight": random.standard_normal(x).astype(np.float16) / 2 for name, x in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
