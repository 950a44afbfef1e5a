"""GGUFs of embedding models, against the checkpoints that they are made of."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from colibrid.common.errors import ColibriError
from tests.embedding.helpers import embed, loaded
from tests.kernels.helpers import same_bits
from tests.support import encoders, tiny
from tests.support.encoders import BERT, CLS, SEP, SPECIALS, VOCABULARY
from tests.support.gguf_files import write_gguf


def write_bert_gguf(folder, path, pooling=gguf.PoolingType.MEAN, lowercase=True):
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(BERT["num_hidden_layers"])
    writer.add_context_length(BERT["max_position_embeddings"])
    writer.add_embedding_length(BERT["hidden_size"])
    writer.add_feed_forward_length(BERT["intermediate_size"])
    writer.add_head_count(BERT["num_attention_heads"])
    writer.add_layer_norm_eps(BERT["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(pooling)
    writer.add_tokenizer_model("bert")
    pieces = [each[2:] if each.startswith("##") else f"\u2581{each}" for each in VOCABULARY[len(SPECIALS) :]]
    writer.add_token_list([*SPECIALS, *pieces])
    writer.add_token_types([gguf.TokenType.CONTROL] * len(SPECIALS) + [gguf.TokenType.NORMAL] * len(pieces))
    writer.add_unk_token_id(1)
    writer.add_bos_token_id(CLS)
    writer.add_sep_token_id(SEP)
    if not lowercase:
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, BERT["num_hidden_layers"])
    for name, values in load_file(folder / "model.safetensors").items():
        if not name.startswith(("pooler.", "embeddings.position_ids")):
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def embeddings_of(model):
    with loaded(model) as runner:
        return embed(runner)


@pytest.mark.parametrize(("pooling", "mode", "lowercase"), [("MEAN", "mean_tokens", True), ("CLS", "cls_token", False)])
def test_a_bert_has_its_checkpoints_bits(daemon, tmp_path, pooling, mode, lowercase):
    folder = encoders.write_bert(tmp_path / "m", encoders.pooling(mode), lowercase=lowercase)
    path = write_bert_gguf(folder, tmp_path / "m.gguf", gguf.PoolingType[pooling], lowercase)
    assert "Warning" not in daemon.colibrid("add", path).stderr
    assert same_bits(embeddings_of(path), embeddings_of(folder))


def test_a_qwen3_embeds_if_its_file_names_a_pooling(daemon, tmp_path):
    folder = encoders.write_qwen3(tmp_path / "m", dtype=np.float32)
    whole = tiny.write_model(tmp_path / "whole", **encoders.QWEN3)
    metadata = {"qwen3.pooling_type": 3, "tokenizer.ggml.add_eos_token": True}
    path = write_gguf(whole, tmp_path / "m.gguf", metadata=metadata, edit=lambda tensors: tensors.pop("output.weight"))
    np.testing.assert_allclose(embeddings_of(path), embeddings_of(folder), atol=1e-6)
    with pytest.raises(ColibriError, match="generates text"):
        embeddings_of(write_gguf(whole, tmp_path / "chat.gguf", metadata=metadata | {"qwen3.pooling_type": None}))


def test_a_reranker_is_refused(daemon, tmp_path):
    path = write_bert_gguf(encoders.write_bert(tmp_path / "m"), tmp_path / "m.gguf", gguf.PoolingType.RANK)
    assert "is a reranker" in daemon.colibrid("add", path, code=1).stderr
