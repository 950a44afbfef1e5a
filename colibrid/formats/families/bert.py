"""Google's BERT: an encoder, on which most small embedding and reranking models are built."""

from colibrid.formats.families.common.family import Family
from colibrid.formats.families.common.options import COMMON_OPTIONS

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

FAMILY = Family(
    None,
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
