"""Z.ai's GLM-4.7-Flash. Its GGUFs are `deepseek2` files."""

from colibrid.formats.families import deepseek_v3

FAMILY = deepseek_v3.FAMILY._replace(
    gguf=None,
    gguf_family="deepseek_v3",
    defaults={"num_experts_per_tok": 4, "first_k_dense_replace": 1},
    moe_layers=deepseek_v3.by_mlp_layer_types,
)
