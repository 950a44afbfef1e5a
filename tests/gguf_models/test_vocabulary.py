"""Tokenizers made from a GGUF's lists."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from colibri_client.chat.tokenizer import Tokenizer
from colibrid.formats.gguf.vocabulary import vocabulary_documents

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def tokenizer(**listed):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in listed.items()}
    return Tokenizer(vocabulary_documents(metadata, Path("m.gguf"))), listed["tokens"]


PIECES = tokenizer(
    model="llama",
    tokens=["<unk>", "<s>", "</s>", "▁", "a", "b", "c", "bc", "ab", "▁a", "a", *BYTES],
    scores=[0.0] * 7 + [-1.0, -2.0, -3.0] + [0.0] * 257,
    token_type=[2, 3, 3] + [1] * 8 + [6] * 256,
    bos_token_id=1,
)


def cut(pair, text):
    return [pair[1][token] for token in pair[0].encode_raw(text)]


def test_sentence_pieces_join_by_score_and_fall_back_to_bytes():
    assert cut(PIECES, "abc ab</s>é") == ["<s>", "▁a", "bc", "▁", "ab", "</s>", "▁", "<0xC3>", "<0xA9>"]
    assert (PIECES[0].end_tokens, PIECES[0].named_tokens) == ({2}, {"bos_token": "<s>"})


def test_a_typed_control_token_is_not_merged_into_one():
    tokens = ["<s>", "<", "s", ">", "<s"]
    merging, _ = tokenizer(model="gemma4", tokens=tokens, merges=["< s", "<s >"], token_type=[3, 1, 1, 1, 1])
    assert merging.encode_plain("<s>") == [4, 3]


def test_gemma_always_has_its_start_token():
    gemma = tokenizer(
        model="gemma4", tokens=["<bos>", "a", "▁", "▁a"], merges=["▁ a"], bos_token_id=0, add_bos_token=False
    )
    assert cut(gemma, "a a") == ["<bos>", "a", "▁a"]


def test_a_continuation_keeps_its_first_space():
    assert [PIECES[0].text_stream(is_continuing)(9) for is_continuing in (False, True)] == ["a", " a"]


@given(data=st.binary(max_size=6))
def test_stray_byte_tokens_spoil_nothing_after_them(data):
    assert "".join(map(PIECES[0].text_stream(), [*(11 + byte for byte in data), 4, 5])).endswith("ab")


def test_the_named_pre_tokenizer_decides_where_words_end():
    def digits(pre):
        return cut(tokenizer(model="gpt2", pre=pre, tokens=["1", "11", "111", "1111"], merges=["1 1", "11 11"]), "1111")

    assert list(map(digits, ("olmo", "qwen2", "deepseek-v3", "joyai-llm", "glm4", "inkling2"))) == [
        ["1111"],
        ["1"] * 4,
        *[["11", "1", "1"]] * 2,
        *[["111", "1"]] * 2,
    ]


def test_kimis_first_files_merge_by_rank_since_they_list_no_merges():
    kimi = tokenizer(model="gpt2", pre="kimi-k2", tokens=["a", "b", "c", "bc", "ab"])
    assert cut(kimi, "abc") == ["a", "bc"]


def test_inklings_turn_goes_on_after_a_message_though_a_file_names_its_end():
    markers = ["message_model", "content_thinking", "content_text", "content_invoke_tool_json", "end_message"]
    tokens = [*(f"<|{each}|>" for each in (*markers, "content_model_end_sampling")), "a"]
    inkling, _ = tokenizer(model="gpt2", pre="inkling2", tokens=tokens, token_type=[3] * 5, eot_token_id=4)
    assert inkling.end_tokens == {5}
