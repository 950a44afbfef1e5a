"""The text model of Alibaba's Qwen3.8-Flash-Next."""

from collections.abc import Collection

from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import MAX_WIDTH, Config, count_in, shown
from colibrid.formats.families import qwen3_5_moe_text
from colibrid.formats.families.common.gguf_names import weights
from colibrid.formats.families.common.qwen_hybrid import (
    DROPPED_AXES,
    HYBRID,
    MOE_TENSORS,
    hybrid_gguf_config,
    recurrent_bytes,
)
from colibrid.formats.gguf_keys import Keys

_USUAL_COMPRESS_RATIO = 4  # Some published files have ratios that are all 0.
_MIXER = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_GATED_MIXER = _MIXER | {"inject": "block_inject_weight", "down_inject": "down_and_inject"}
_INDEXER = {"q_proj": "q_proj", "k_proj": "k_proj", "q_norm": "q_layernorm", "k_norm": "k_layernorm"}
_NGRAMS = {"key": "key_proj", "value": "value_proj"} | {x: x for x in ("norm_key", "norm_query", "norm_conv", "conv1d")}
# The hash's constants, by their keys in a GGUF and their tensors in a checkpoint.
_HASH = {
    "layer_multipliers": "layer_multipliers",
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
}


def _module(theirs: str, ours: str, names: dict[str, str]) -> dict[str, str]:
    return weights(**{theirs + key: f"{ours}.{value}" for key, value in names.items()})


_LAYER = {
    **MOE_TENSORS,
    **_module("hc_attn_", "attn_hyper_connection", _GATED_MIXER),
    **_module("hc_ffn_", "mlp_hyper_connection", _GATED_MIXER),
    **_module("nextn.hc_head_", "hyper_connection_mixer", _MIXER),
    **_module("indexer.", "self_attn.indexer", _INDEXER),
    **_module("ple_", "ple", _NGRAMS),
}
_OUTER = {
    **weights(token_embd="model.embed_tokens", output="lm_head", per_layer_token_embd="model.ngram_embedding"),
    **_module("output_hc_", "model.hyper_connection_mixer", _MIXER),
}


def _ngram_config(keys: Keys) -> Config:
    layers = keys.get("ple.layers", list[int], [])
    if not layers:
        return {}
    size = keys.get("ple.ngram_size", int)
    heads = (size - 1) * keys.get("ple.heads_per_ngram", int)
    constants = {ours: keys.get(f"ple.{theirs}", list[int]) for theirs, ours in _HASH.items()}
    if len(layers) > 1 or [len(each) for each in constants.values()] != [size, heads, heads]:
        raise ColibriError(f"{keys.path} must have n-grams in one layer, with hash constants for {heads} heads")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": heads * keys.get("embedding_length_per_layer_input", int),
        "ple_conv_kernel_size": keys.get("ple.conv_kernel", int),
        "ngram_size": size,
        "heads_per_ngram": keys.get("ple.heads_per_ngram", int),
        "eos_token_id": keys.get("ple.eos_token_id", int),
        "ngram_hash": constants,
    }


def _gguf_config(keys: Keys, _: Collection[str]) -> Config:
    stated = keys.raw("attention.compress_ratios")
    ratios = {each for each in (stated if isinstance(stated, list) else [stated]) if each}
    if len(ratios) > 1:
        raise ColibriError(f"{keys.path} has several attention.compress_ratios, which is not supported")
    return {
        **hybrid_gguf_config(keys),
        **_ngram_config(keys),
        "has_tiled_value_heads": True,
        "output_gate_type": "sigmoid",  # no key says so
        "hc_count": keys.get("hyper_connection.count", int),
        "hc_lowrank": keys.get("hyper_connection.low_rank", int),
        "indexer_n_heads": keys.get("attention.indexer.head_count", int),
        "indexer_head_dim": keys.get("attention.indexer.key_length", int),
        "indexer_budget": keys.get("attention.indexer.top_k", int),
        "indexer_compress_ratio": ratios.pop() if ratios else _USUAL_COMPRESS_RATIO,
    }


def _recurrent_bytes(config: Config, depth: int, origin: object) -> int:
    """A layer with n-grams keeps the inputs of a dilated convolution too."""
    from colibri_kernels.common.layout import padded  # It brings NumPy, which would slow the start of every command.

    layers = config.get("ple_layer_ids", [])
    if not isinstance(layers, list) or not all(type(each) is int and 1 <= each <= depth for each in layers):
        raise ColibriError(f"{origin}: ple_layer_ids must list layers from 1 to {depth}, not {shown(layers)}")
    names = ("hc_count", "hidden_size", "ple_conv_kernel_size", "ngram_size")
    streams, dim, taps, dilation = (count_in(config, name, MAX_WIDTH, origin) for name in names)
    return recurrent_bytes(config, depth, origin, len(set(layers)) * (taps - 1) * dilation * padded(streams * dim))


FAMILY = qwen3_5_moe_text.FAMILY._replace(
    gguf=qwen3_5_moe_text.ARCHITECTURE._replace(
        name="qwen4exp",
        config=_gguf_config,
        layer=_LAYER,
        outer=_OUTER,
        dropped_axes=DROPPED_AXES | {"ple_conv1d.weight": (1, 3)},
    ),
    defaults={**HYBRID.defaults, "num_experts_per_tok": 10, "hc_count": 4, "ple_conv_kernel_size": 4, "ngram_size": 3},
    supported={**HYBRID.supported, "output_gate_type": ("sigmoid", "silu"), "indexer_kv_heads": (1,)},
    layer_types=(*HYBRID.layer_types, "indexed_attention", "qwen_sparse_attention"),
    recurrent_bytes=_recurrent_bytes,
    tables=(".ngram_embedding",),
    table_reader=".ple.",
    integer_tensors=tuple(_HASH.values()),
    mtp_names={
        **HYBRID.mtp_names,
        "mtp.fc_embedding.": "e_proj.",
        "mtp.fc_hidden.": "h_proj.",
        "mtp.hyper_connection_mixer.": "hyper_connection_mixer.",
    },
)
