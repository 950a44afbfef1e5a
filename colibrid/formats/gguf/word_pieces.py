"""From a GGUF's `bert` vocabulary back to the WordPiece tokenizer that it was made of."""

from typing import Any

from colibrid.common.errors import ColibriError
from colibrid.formats.gguf_keys import Keys

_CONTROL = 3
_WORD_START = "\u2581"  # llama.cpp marks the pieces that begin a word, where BERT marks the others
_DEFAULT_IDS = {"unknown": 100, "bos": 101, "seperator": 102}  # The last is spelt so in the files.


def _piece(token: str) -> str:
    return token.removeprefix(_WORD_START) if token.startswith(_WORD_START) else f"##{token}"


def word_piece_tokenizer(keys: Keys) -> dict[str, Any]:
    tokens = keys.get("tokens", list[str])
    roles = [keys.get(f"{role}_token_id", int, default) for role, default in _DEFAULT_IDS.items()]
    if not all(0 <= number < len(tokens) for number in roles):
        raise ColibriError(f"{keys.path}: its vocabulary lacks one of [UNK], [CLS] and [SEP]")
    types = keys.get("token_type", list[int], [])[: len(tokens)]
    controls = {*roles, *(number for number, kind in enumerate(types) if kind == _CONTROL)}
    pieces = [token if number in controls else _piece(token) for number, token in enumerate(tokens)]
    unknown, first, last = roles
    lowercase = keys.get("normalizer.lowercase", bool, True)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": each, "content": pieces[each], "special": True, **flags} for each in sorted(controls)],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": lowercase,
            "strip_accents": keys.get("normalizer.strip_accents", bool, lowercase),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": [pieces[first], first], "sep": [pieces[last], last]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": pieces[unknown],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {piece: number for number, piece in enumerate(pieces)},
        },
    }
