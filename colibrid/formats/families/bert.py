"""Google's BERT: an encoder, on which most small embedding and reranking models are built."""

from colibrid.formats.config_values import Config
from colibrid.formats.families.common.family import Architecture, Family, Shapes
from colibrid.formats.families.common.gguf_names import weights
from colibrid.formats.families.common.options import COMMON_OPTIONS
from colibrid.formats.gguf_keys import Keys

# A layer's tensors are given a decoder's names, by which weights are quantised and placed.
_ALIASES = {
    "bert.": "",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "embeddings.word_embeddings.": "model.embed_tokens.",
    "encoder.layer.": "model.layers.",
    "attention.self.query.": "self_attn.q_proj.",
    "attention.self.key.": "self_attn.k_proj.",
    "attention.self.value.": "self_attn.v_proj.",
    "attention.output.dense.": "self_attn.o_proj.",
    "intermediate.dense.": "mlp.up_proj.",
    "output.dense.": "mlp.down_proj.",
}
_ARCHITECTURES = ("BertModel", "BertForMaskedLM", "BertForPreTraining", "BertForSequenceClassification")


def _with_biases(**names: str) -> dict[str, str]:
    return weights(**names) | {f"{theirs}.bias": f"{ours}.bias" for theirs, ours in names.items()}


_GGUF_LAYER = _with_biases(
    **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
    attn_output="self_attn.o_proj",
    attn_output_norm="attention.output.LayerNorm",
    ffn_up="mlp.up_proj",
    ffn_down="mlp.down_proj",
    layer_output_norm="output.LayerNorm",
)
_GGUF_OUTER = _with_biases(token_embd_norm="embeddings.LayerNorm") | weights(
    token_embd="model.embed_tokens",
    token_types="embeddings.token_type_embeddings",
    position_embd="embeddings.position_embeddings",
)


def _gguf_config(keys: Keys, shapes: Shapes) -> Config:
    token_types = shapes.get("token_types.weight") or (2,)  # The client reports it if it is missing.
    return {"layer_norm_eps": keys.get("attention.layer_norm_epsilon", float), "type_vocab_size": token_types[0]}


FAMILY = Family(
    Architecture("bert", _gguf_config, _GGUF_LAYER, _GGUF_OUTER),
    moe_layers=None,
    supported={
        **COMMON_OPTIONS,
        "architectures": tuple([name] for name in _ARCHITECTURES),
        "hidden_act": ("gelu",),
        "position_embedding_type": ("absolute",),
        **dict.fromkeys(("is_causal", "is_decoder", "add_cross_attention"), (False,)),
        "pruned_heads": ({},),
    },
    aliases=_ALIASES,
    ignored=("cls.", "embeddings.position_ids", "embeddings.token_type_ids"),
    is_encoder=True,
)
