"""Tiny embedding and reranking models, laid out as they are released, with a token for each letter."""

import json
import string
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import load_file, save_file

from tests.support import tiny

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
CLS, SEP = 2, 3
VOCABULARY = [*SPECIALS, *string.ascii_letters, *(f"##{each}" for each in string.ascii_letters), *string.punctuation]
# No size is a multiple of a vector, a panel or a group.
BERT = {
    "model_type": "bert",
    "architectures": ["BertModel"],
    "vocab_size": len(VOCABULARY),
    "hidden_size": 42,
    "intermediate_size": 55,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 320,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-5,
}
QWEN3 = tiny.REFERENCES["qwen3-dense"] | {"hidden_size": 42, "architectures": ["Qwen3ForCausalLM"]}
RERANKER = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
QUERY = "Which bird hovers?"
# The last is past one split of the attention's softmax.
TEXTS = ["Hummingbirds hover.", "a", "", "Ünïcode 日本 [SEP] stays", "A-quick-brown-Fox-jumps-over-a-dog." * 8]
RECORDED = Path(__file__).parents[1] / "data/reference_embeddings.npz"


def modules(*names):
    paths = ["" if name == "Transformer" else f"{number}_{name}" for number, name in enumerate(names)]
    return [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{name}"}
        for number, (name, path) in enumerate(zip(names, paths, strict=True))
    ]


def pooling(*modes, normalises=True):
    """The files of sentence-transformers, by name."""
    return {
        "modules.json": modules("Transformer", "Pooling", *["Normalize"] * normalises),
        "1_Pooling/config.json": {"word_embedding_dimension": 42, **{f"pooling_mode_{mode}": True for mode in modes}},
    }


def write_files(folder, files):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(value))
    return folder


def _word_pieces(lowercase):
    model = tokenizers.models.WordPiece({text: number for number, text in enumerate(VOCABULARY)}, unk_token="[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", CLS), ("[SEP]", SEP)]
    )
    tokenizer.add_special_tokens(SPECIALS)
    # Releases often carry the settings that they were trained with.
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=16)
    return json.loads(tokenizer.to_str())


def _bert_shapes(config):
    dim, hidden = config["hidden_size"], config["intermediate_size"]
    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    shapes = {f"embeddings.{name}_embeddings.weight": (config[key], dim) for name, key in tables.items()}
    modules = {"embeddings.LayerNorm": (dim,), "pooler.dense": (dim, dim)}
    for layer in range(config["num_hidden_layers"]):
        own = {f"attention.{name}": (dim, dim) for name in ("self.query", "self.key", "self.value", "output.dense")}
        own |= {"intermediate.dense": (hidden, dim), "output.dense": (dim, hidden)}
        own |= {"attention.output.LayerNorm": (dim,), "output.LayerNorm": (dim,)}
        modules |= {f"encoder.layer.{layer}.{name}": shape for name, shape in own.items()}
    if "id2label" in config:
        modules["classifier"] = (len(config["id2label"]), dim)
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def write_bert(folder, files=None, dtype=np.float32, lowercase=True, is_original=False, **changes):
    """The original release has a head for masked words, and calls a norm's weights gamma and beta."""
    config = BERT | changes
    random = np.random.RandomState(0)
    weights = {"embeddings.position_ids": np.arange(config["max_position_embeddings"])[None]}
    for name, shape in _bert_shapes(config).items():
        values = random.standard_normal(shape)
        values = name.endswith("weight") + values / 4 if len(shape) == 1 else 1.5 * values / shape[-1] ** 0.5
        weights[name] = values.astype(np.float32).astype(dtype)
    if config["architectures"] != ["BertModel"]:
        weights = {name if "classifier" in name else f"bert.{name}": each for name, each in weights.items()}
    if is_original:
        weights = {
            x.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weights[x] for x in weights
        }
        weights["cls.predictions.bias"] = np.zeros(config["vocab_size"], dtype)
    settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": lowercase, "model_max_length": 300}
    own = {"config.json": config, "tokenizer.json": _word_pieces(lowercase), "tokenizer_config.json": settings}
    write_files(folder, own | (files or {}))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_qwen3(folder, files=None, **changes):
    """It has no head, though its config unties one, and no `model.` in its names. Its tokenizer ends each text."""
    tiny.write_model(folder, **QWEN3 | {"dtype": ml_dtypes.bfloat16} | changes)
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]
    bare = {name.removeprefix("model."): values for name, values in weights.items()}
    save_file(bare, folder / "model.safetensors", {"format": "pt"})
    tokenizer = tokenizers.Tokenizer.from_str(tiny.tokenizer_json())
    end = tiny.CONTROLS[0]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"$A {end}", None, [(end, tiny.END)])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": end, "chat_template": tiny.TEMPLATE}
    own = {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": settings,
        "config_sentence_transformers.json": {"prompts": {"query": "Query: "}, "default_prompt_name": None},
    }
    return write_files(folder, own | pooling("lasttoken") | (files or {}))


_EVERY_MODE = ("lasttoken", "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens")
_PROMPTED = {
    "sentence_bert_config.json": {"max_seq_length": 310, "do_lower_case": True},
    "config_sentence_transformers.json": {"prompts": {"query": "Query: "}, "default_prompt_name": "query"},
}
_UNCASED = {"tokenizer_config.json": {"tokenizer_class": "BertTokenizer", "model_max_length": 300}}  # by default
_MASKED = {"architectures": ["BertForMaskedLM"]}
# The models whose embeddings and scores are recorded from sentence-transformers.
EMBEDDERS = {
    "mean": lambda folder: write_bert(folder, pooling("mean_tokens")),
    "every-mode": lambda folder: write_bert(folder, pooling(*_EVERY_MODE, normalises=False), np.float16),
    "prompted": lambda folder: write_bert(folder, pooling("cls_token") | _PROMPTED, lowercase=False),
    "original": lambda folder: write_bert(folder, _UNCASED, lowercase=False, is_original=True, **_MASKED),
    "qwen3": write_qwen3,
}
RERANKERS = {
    "sigmoid": lambda folder: write_bert(folder, **RERANKER),
    "logits": lambda folder: write_bert(
        folder, **RERANKER, sbert_ce_default_activation_function="torch.nn.modules.linear.Identity"
    ),
}
