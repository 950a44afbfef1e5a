"""How byte-level tokenizers split text into words before BPE, by llama.cpp's name for each way."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]


def split_step(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    keeps_whole_words: bool = False  # that are in the vocabulary, whatever the merges would make of them
    adds_start: bool = False

    def steps(self) -> Json:
        """As tokenizer.json has them."""
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        splits = [*map(split_step, self.patterns), as_bytes]
        return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": splits}, "decoder": as_bytes}


def merges_by_rank(ranks: Mapping[str, int]) -> list[tuple[str, str]]:
    """tiktoken lists no merges: any two tokens join if they spell a third, the one of lowest rank first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, min(len(token), 1024))
        if token[:cut] in ranks and token[cut:] in ranks
    ]


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT4 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN35 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT4O_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
_GPT4O_WORDS = _GPT4O_WORD % f"{_UPPER}*{_LOWER}+" + _GPT4O_WORD % f"{_UPPER}+{_LOWER}*"
_GPT4O = _GPT4O_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
_KIMI_UPPER, _KIMI_LOWER = (each[:-1] + r"&&[^\p{Han}]]" for each in (_UPPER, _LOWER))
_KIMI_WORDS = _GPT4O_WORD % f"{_KIMI_UPPER}*{_KIMI_LOWER}+" + _GPT4O_WORD % f"{_KIMI_UPPER}+{_KIMI_LOWER}*"
_KIMI = r"\p{Han}+|" + _KIMI_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_DEEPSEEK = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
_DEEPSEEK_STEPS = (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK)
PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), PreTokenizer((_GPT2,))),
    **dict.fromkeys(("refact", "starcoder", "smollm"), PreTokenizer((r"\p{N}", _GPT2))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((_GPT4 % "",))),
    **dict.fromkeys(("gpt-4o", "inkling2"), PreTokenizer((_GPT4O,), keeps_whole_words=True)),
    "minimax-m2": PreTokenizer((_GPT4O,)),
    "kimi-k2": PreTokenizer((_KIMI,), keeps_whole_words=True),
    "qwen35": PreTokenizer((_QWEN35 + _SPACES,)),
    **dict.fromkeys(("glm4", "glm5"), PreTokenizer((_GPT4 % "{1,3}",), keeps_whole_words=True)),
    "chatglm-bpe": PreTokenizer((_GPT4 % "{1,3}",)),
    "llama-bpe": PreTokenizer((_GPT4 % "{1,3}",), keeps_whole_words=True, adds_start=True),
    **dict.fromkeys(("deepseek-v3", "joyai-llm"), PreTokenizer(_DEEPSEEK_STEPS)),
}
