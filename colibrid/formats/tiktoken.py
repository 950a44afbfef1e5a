"""From Kimi's tiktoken.model to a tokenizer.json. Each line of it has a token's bytes in base64, and its id."""

import base64
from collections.abc import Mapping

import msgspec

from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError
from colibrid.formats.pre_tokenizers import PRE_TOKENIZERS, merges_by_rank

TIKTOKEN_FILE = "tiktoken.model"
_KIMIS_CLASS = "TikTokenTokenizer"  # How text is split is in that class's code, and in no file.
_RESERVED_TOKENS = 256  # follow the others. tokenizer_config.json names some of them

# Byte-level BPE writes each byte as a printable character: itself if it is one, or else the next free one.
_UNPRINTABLE = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
_AS_PRINTABLE = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}


class _AddedToken(msgspec.Struct):
    content: str
    special: bool = True


class _Settings(msgspec.Struct):
    tokenizer_class: str | None = None
    added_tokens_decoder: dict[int, _AddedToken] = {}


def _ranks(text: str) -> dict[str, int]:
    ranks = {}
    for number, line in enumerate(text.splitlines(), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True).decode("latin-1").translate(_AS_PRINTABLE)] = int(rank)
            except ValueError as error:
                raise ColibriError(f"line {number} of {TIKTOKEN_FILE} is not a token in base64 and an id") from error
    if sorted(ranks.values()) != list(range(max(len(ranks), 256))):
        raise ColibriError(f"{TIKTOKEN_FILE} lacks some tokens, or has one twice. Download it again")
    return ranks


def tokenizer_from_tiktoken(documents: Mapping[str, str]) -> str:
    settings = parse_json(documents.get("tokenizer_config.json", "{}"), _Settings, "tokenizer_config.json")
    if settings.tokenizer_class != _KIMIS_CLASS:
        raise ColibriError(f"only Kimi's {TIKTOKEN_FILE} is supported. Copy a tokenizer.json into the model's folder")
    ranks = _ranks(documents[TIKTOKEN_FILE])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = []
    vocabulary = dict(ranks)
    for number in range(len(ranks), len(ranks) + _RESERVED_TOKENS):
        token = settings.added_tokens_decoder.get(number, _AddedToken(f"<|reserved_token_{number}|>"))
        added.append({"id": number, "content": token.content, "special": token.special, **flags})
        vocabulary[token.content] = number
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges_by_rank(ranks), "ignore_merges": True}
    tokenizer = {"version": "1.0", "added_tokens": added, **PRE_TOKENIZERS["kimi-k2"].steps(), "model": model}
    return msgspec.json.encode(tokenizer).decode()
