"""What Qwen3-Next and its successors share: gated DeltaNets among layers of attention, and an MTP head under `mtp.`."""

from colibrid.formats.config_values import MAX_LAYERS, MAX_WIDTH, Config, count_in
from colibrid.formats.families.common.family import Family
from colibrid.formats.families.common.gguf_config import SOFTMAX_GATING, head_dim_of
from colibrid.formats.families.common.gguf_names import ATTENTION, EXPERTS, MTP, QK_NORMS, mlp, weights
from colibrid.formats.families.common.options import PLAIN_OPTIONS
from colibrid.formats.families.common.state import recurrent_bytes_of
from colibrid.formats.gguf_keys import Keys

_LINEAR, _FULL = "linear_attention", "full_attention"
_PROJECTIONS = {
    "attn_qkv": "qkv",
    "attn_gate": "z",
    "ssm_beta": "b",
    "ssm_alpha": "a",
    "attn_qkv_gate": "qkv_z",
    "ssm_beta_alpha": "b_a",  # the same, joined in pairs
    "ssm_in": "qkvz",
    "ssm_ba": "ba",  # grouped by key head
}
_TENSORS = {
    **ATTENTION,
    **QK_NORMS,
    **MTP,
    **weights(**{theirs: f"linear_attn.in_proj_{ours}" for theirs, ours in _PROJECTIONS.items()}),
    **weights(ssm_conv1d="linear_attn.conv1d", ssm_norm="linear_attn.norm", ssm_out="linear_attn.out_proj"),
    **weights(post_attention_norm="post_attention_layernorm"),
    **dict.fromkeys(("ssm_dt.bias", "ssm_dt"), "linear_attn.dt_bias"),  # the second is ollama's
    "ssm_a": "linear_attn.decay_rate",
}
DENSE_TENSORS = _TENSORS | mlp("", "mlp")
MOE_TENSORS = {
    **_TENSORS,
    **EXPERTS,
    **mlp("_shexp", "mlp.shared_expert"),
    **weights(ffn_gate_inp="mlp.gate", ffn_gate_inp_shexp="mlp.shared_expert_gate"),
}
DROPPED_AXES = {"ssm_conv1d.weight": (1, 3), "ffn_gate_inp_shexp.weight": (0, 2)}


def _layer_types(keys: Keys, depth: int) -> list[str]:
    """Files say it in one of three ways. The last is ollama's."""
    is_recurrent = keys.get("attention.recurrent_layers", list[bool], [])
    if not is_recurrent and isinstance(keys.raw("attention.head_count_kv"), list):
        is_recurrent = [not heads for heads in keys.get("attention.head_count_kv", list[int])]
    if not is_recurrent:
        interval = max(1, keys.get("full_attention_interval", int, 4))
        is_recurrent = [bool((layer + 1) % interval) for layer in range(min(depth, MAX_LAYERS))]
    return [_LINEAR if each else _FULL for each in is_recurrent[:depth]]


def hybrid_gguf_config(keys: Keys) -> Config:
    keys.require("expert_gating_func", (SOFTMAX_GATING,))
    value_heads = keys.get("ssm.time_step_rank", int)
    config: Config = {
        "layer_types": _layer_types(keys, keys.get("block_count", int) - keys.get("nextn_predict_layers", int, 0)),
        "partial_rotary_factor": keys.get("rope.dimension_count", int, head_dim_of(keys)) / head_dim_of(keys),
        "linear_conv_kernel_dim": keys.get("ssm.conv_kernel", int),
        "linear_num_key_heads": keys.get("ssm.group_count", int),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.get("ssm.state_size", int),
        "linear_value_head_dim": keys.get("ssm.inner_size", int) // max(1, value_heads),
        "norms_include_one": True,
        # A file with experts may state 0 for this.
        "intermediate_size": keys.get("feed_forward_length", int, 0) or 1,
    }
    if isinstance(keys.raw("attention.head_count_kv"), list):
        config["num_key_value_heads"] = max(keys.get("attention.head_count_kv", list[int]), default=0)
    return config | keys.renamed({"expert_shared_feed_forward_length": "shared_expert_intermediate_size"})


def recurrent_bytes(config: Config, depth: int, origin: object, other_values: int = 0) -> int:
    """Of the DeltaNets, and of so many more values."""
    # These bring NumPy, which would slow the start of every command.
    from colibri_kernels.common.layout import padded
    from colibri_kernels.ops.recurrent import DeltaHeads

    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    keys, values, key_dim, value_dim, taps = (count_in(config, f"linear_{each}", MAX_WIDTH, origin) for each in names)
    heads = DeltaHeads(keys, values, key_dim, value_dim)
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and kinds:
        layers = kinds.count(_LINEAR)
    else:
        layers = depth - depth // count_in(config, "full_attention_interval", MAX_LAYERS, origin)
    in_layer = heads.state_values + (taps - 1) * padded(2 * heads.key_width + heads.value_width)
    return recurrent_bytes_of(layers * in_layer + other_values, origin)


HYBRID = Family(
    gguf=None,
    defaults={
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "full_attention_interval": 4,
        "num_experts_per_tok": 8,
    },
    supported={**PLAIN_OPTIONS, "partial_rotary_factor": (0.25, 0.5, 0.75, 1), "attn_output_gate": (True,)},
    layer_types=(_LINEAR, _FULL),
    recurrent_bytes=recurrent_bytes,
    has_mtp=True,
    mtp_names={
        "mtp.layers.0.": "",
        "mtp.fc.": "eh_proj.",
        "mtp.pre_fc_norm_embedding.": "enorm.",
        "mtp.pre_fc_norm_hidden.": "hnorm.",
        "mtp.norm.": "shared_head.norm.",
    },
    ignored=("mtp.",),  # any further layers of the head
)
