"""From a GGUF's vocabulary to a tokenizer.json that tokenises as llama.cpp does, and the files that go with it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from colibrid.common.end_tokens import END_TOKENS
from colibrid.common.errors import ColibriError
from colibrid.formats.gguf.header import Metadata
from colibrid.formats.gguf.word_pieces import word_piece_tokenizer
from colibrid.formats.gguf_keys import Keys
from colibrid.formats.pre_tokenizers import PRE_TOKENIZERS, merges_by_rank, split_step

Json = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "\u2581"
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_TEMPLATES = {
    "chat_template": "chat_template.jinja",
    "chat_template.tool_use": "additional_chat_templates/tool_use.jinja",
}


class _TokenizerParts(NamedTuple):
    steps: Json
    model: Json
    adds_start: bool


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _listed_merges(keys: Keys) -> list[tuple[str, str]]:
    pairs = []
    for merge in keys.get("merges", list[str], []):
        first, _, second = merge[1:].partition(" ")  # The first token may itself start with a space.
        pairs.append((merge[:1] + first, second))
    return pairs


def _byte_level(keys: Keys) -> _TokenizerParts:
    name = keys.get("pre", str, "default")
    if name not in PRE_TOKENIZERS:
        raise ColibriError(
            f"{keys.path}: the pre-tokenizer {name!r:.100} is not supported. Supported: {', '.join(PRE_TOKENIZERS)}"
        )
    pre_tokenizer = PRE_TOKENIZERS[name]
    merges = _listed_merges(keys)
    if name == "kimi-k2" and not merges:  # Its first files have none, since tiktoken has none.
        merges = merges_by_rank({token: rank for rank, token in enumerate(keys.get("tokens", list[str]))})
    model = {"merges": merges, "ignore_merges": pre_tokenizer.keeps_whole_words}
    return _TokenizerParts(pre_tokenizer.steps(), model, pre_tokenizer.adds_start)


def _with_byte_tokens(merges: list[tuple[str, str]], adds_space: bool, **steps: Json) -> _TokenizerParts:
    normalizers = [_replace(" ", _SPACE)]
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if adds_space:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    steps["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    steps["decoder"] = {"type": "Sequence", "decoders": decoders}
    return _TokenizerParts(steps, {"merges": merges, "byte_fallback": True}, adds_start=True)


def _sentence_piece(keys: Keys) -> _TokenizerParts:
    """It has no merges: any two tokens join if they spell a third, the one of highest score first."""
    tokens = keys.get("tokens", list[str])
    scores = dict(zip(tokens, keys.get("scores", list[float], [0.0] * len(tokens)), strict=False))
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(scores, key=lambda token: -scores[token])
        for cut in range(min(len(token), 256) - 1, 0, -1)
        if token[:cut] in scores and token[cut:] in scores
    ]
    return _with_byte_tokens(merges, keys.get("add_space_prefix", bool, True))


_TOKENIZERS: dict[str, Callable[[Keys], _TokenizerParts]] = {
    "gpt2": _byte_level,
    "llama": _sentence_piece,
    "gemma4": lambda keys: _with_byte_tokens(_listed_merges(keys), False, pre_tokenizer=split_step(r"\n+")),
}


def _framed_by(tokens: list[str], starts: list[int], ends: list[int]) -> Json:
    before, after = ([{"SpecialToken": {"id": tokens[x], "type_id": 0}} for x in each] for each in (starts, ends))
    single = [*before, {"Sequence": {"id": "A", "type_id": 0}}, *after]
    known = {tokens[x]: {"id": tokens[x], "ids": [x], "tokens": [tokens[x]]} for x in (*starts, *ends)}
    return {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": known}


def _token_types(keys: Keys, tokens: list[str], roles: dict[str, int]) -> list[int]:
    """Some files give a token that starts or ends a turn the normal type, which would make it text."""
    types = list(keys.get("token_type", list[int], []))
    types += [_NORMAL] * (len(tokens) - len(types))
    named = {roles.get(role) for role in ("bos", "eos", "eot", "eom")}
    for number, token in enumerate(tokens):
        is_named_tag = number in named and token.startswith("<")  # some files name a comma as an unused start
        if types[number] == _NORMAL and (is_named_tag or token in END_TOKENS):
            types[number] = _CONTROL
    return types


def _tokenizer(keys: Keys, tokens: list[str], kind: _TokenizerParts, roles: dict[str, int], may_add_end: bool) -> Json:
    vocabulary: dict[str, int] = {}
    for number, token in enumerate(tokens):  # Of duplicate tokens, the first keeps its text.
        vocabulary[f"{token}\ufdd0{number}" if token in vocabulary else token] = number
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": number, "content": token, "special": category != _USER_DEFINED, **flags}
        for (token, number), category in zip(vocabulary.items(), _token_types(keys, tokens, roles), strict=False)
        if token and category in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    merges = [pair for pair in kind.model["merges"] if all(each in vocabulary for each in (*pair, "".join(pair)))]
    tokenizer = {"version": "1.0", "added_tokens": added, **kind.steps}
    is_gemma = keys.get("model", str) == "gemma4"  # its first files wrongly say that it has no start token
    adds_start = "bos" in roles and (is_gemma or keys.get("add_bos_token", bool, kind.adds_start))
    adds_end = "eos" in roles and may_add_end and keys.get("add_eos_token", bool, False)
    if adds_start or adds_end:
        starts, ends = [roles["bos"]] if adds_start else [], [roles["eos"]] if adds_end else []
        tokenizer["post_processor"] = _framed_by(tokens, starts, ends)
    return tokenizer | {"model": {"type": "BPE", "vocab": vocabulary, **kind.model, "merges": merges}}


def vocabulary_documents(metadata: Metadata, path: Path, may_add_end: bool = False) -> dict[str, str]:
    """`may_add_end` is for an embedding model, whose texts end with a token if the file says so."""
    keys = Keys(metadata, "tokenizer.ggml.", path)
    name = keys.get("model", str, "none")
    if name in ("none", "no_vocab"):
        return {}
    if name == "bert":
        return {"tokenizer.json": msgspec.json.encode(word_piece_tokenizer(keys)).decode()}
    if name not in _TOKENIZERS:
        supported = ", ".join([*_TOKENIZERS, "bert"])
        raise ColibriError(f"{path}: the tokenizer {name!r:.100} is not supported. Supported: {supported}")
    tokens = keys.get("tokens", list[str])
    roles = {role: keys.get(f"{role}_token_id", int, -1) for role in (*_NAMED, "eot", "eom")}
    roles = {role: number for role, number in roles.items() if 0 <= number < len(tokens)}
    tokenizer = _tokenizer(keys, tokens, _TOKENIZERS[name](keys), roles, may_add_end)
    ends = [roles[role] for role in ("eos", "eot", "eom") if role in roles]
    ends += [each for each in keys.get("eos_token_ids", list[int], []) if 0 <= each < len(tokens)]  # ollama's
    # Where `</s>` has the normal type it is an HTML tag, and isn't among the added tokens.
    ends += [each["id"] for each in tokenizer["added_tokens"] if each["content"] in {*END_TOKENS, "</s>"}]
    sampling = Keys(metadata, "general.sampling.", path).renamed(_SAMPLING)
    if suppressed := keys.get("suppress_tokens", list[int], []):
        sampling["suppress_tokens"] = list(suppressed)
    documents = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": {ours: tokens[roles[role]] for role, ours in _NAMED.items() if role in roles},
        "generation_config.json": {"eos_token_id": ends, **sampling},
    }
    templates = {file: Keys(metadata, "tokenizer.", path).get(key, str, "") for key, file in _TEMPLATES.items()}
    texts = {file: msgspec.json.encode(value).decode() for file, value in documents.items()}
    return texts | {file: template for file, template in templates.items() if template}
