"""DeepSeek V3.2: V3, with an indexer in every layer. GLM-5 borrows that."""

from collections.abc import Collection

from colibrid.formats.config_values import Config
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.deepseek_v3 import LATENT_TENSORS, SIGMOID_OPTIONS, by_mlp_layer_types, latent_config
from colibrid.formats.gguf_keys import Keys

INDEXED_TENSORS = {
    **LATENT_TENSORS,
    "indexer.attn_q_b.weight": "self_attn.indexer.wq_b.weight",
    "indexer.attn_k.weight": "self_attn.indexer.wk.weight",
    "indexer.proj.weight": "self_attn.indexer.weights_proj.weight",
    **{f"indexer.k_norm.{each}": f"self_attn.indexer.k_norm.{each}" for each in ("weight", "bias")},
}


def indexed_config(keys: Keys, tensors: Collection[str]) -> Config:
    sizes = {"head_count": "index_n_heads", "key_length": "index_head_dim", "top_k": "index_topk"}
    return latent_config(keys, tensors) | keys.renamed(sizes, "attention.indexer.")


FAMILY = Family(
    Architecture("deepseek32", indexed_config, INDEXED_TENSORS),
    defaults={"num_experts_per_tok": 8, "first_k_dense_replace": 3},
    moe_layers=by_mlp_layer_types,
    experts_key="n_routed_experts",
    supported={**SIGMOID_OPTIONS, "rope_interleave": (True,)},
    layer_types=("indexed_attention", "deepseek_sparse_attention"),
    has_mtp=True,
)
