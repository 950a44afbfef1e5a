"""Z.ai's GLM-5."""

from collections.abc import Collection

from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import Config
from colibrid.formats.families.common.family import Architecture, Family
from colibrid.formats.families.deepseek_v3 import LATENT_TENSORS, SIGMOID_OPTIONS, after_dense_layers, latent_config
from colibrid.formats.gguf_keys import Keys

_INDEXER = {
    "indexer.attn_q_b.weight": "self_attn.indexer.wq_b.weight",
    "indexer.attn_k.weight": "self_attn.indexer.wk.weight",
    "indexer.proj.weight": "self_attn.indexer.weights_proj.weight",
    **{f"indexer.k_norm.{each}": f"self_attn.indexer.k_norm.{each}" for each in ("weight", "bias")},
}


def _moe_layers(config: Config, depth: int, origin: object) -> list[int]:
    kinds = config.get("mlp_layer_types")
    if kinds is None:
        return after_dense_layers(config, depth, origin)
    if not isinstance(kinds, list) or len(kinds) != depth or any(x not in ("dense", "sparse") for x in kinds):
        raise ColibriError(f'{origin}: mlp_layer_types must say "dense" or "sparse" for each of {depth} layers')
    return [layer for layer, kind in enumerate(kinds) if kind == "sparse"]


def _gguf_config(keys: Keys, tensors: Collection[str]) -> Config:
    sizes = {"head_count": "index_n_heads", "key_length": "index_head_dim", "top_k": "index_topk"}
    config = latent_config(keys, tensors) | keys.renamed(sizes, "attention.indexer.")
    if are_full := keys.get("attention.indexer.types", list[bool], []):
        return config | {"indexer_types": ["full" if is_full else "shared" for is_full in are_full]}
    is_glm_5_2 = keys.get("context_length", int) >= 1 << 20  # its first files don't say which layers share
    return config | ({"index_topk_freq": 4, "index_skip_topk_offset": 3} if is_glm_5_2 else {})


FAMILY = Family(
    Architecture("glm-dsa", _gguf_config, LATENT_TENSORS | _INDEXER),
    defaults={"num_experts_per_tok": 8, "first_k_dense_replace": 3},
    moe_layers=_moe_layers,
    experts_key="n_routed_experts",
    supported={**SIGMOID_OPTIONS, "rope_interleave": (True,), "indexer_rope_interleave": (True,)},
    layer_types=("indexed_attention", "deepseek_sparse_attention"),
    has_mtp=True,
)
