"""Filling in the middle: the prompt that asks a code model for the text between a prefix and a suffix."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from colibri_client.chat.context import Context
from colibri_client.chat.tokenizer import Tokenizer
from colibrid.common.errors import ColibriError


class InfillTokens(NamedTuple):
    prefix: str
    suffix: str
    middle: str
    repository: str = ""  # before a repository's name
    file: str = ""  # before each file's name
    padding: str = ""


_SPELLINGS = (
    InfillTokens("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>", "<|fim_pad|>"),
    InfillTokens("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<reponame>", "<filename>", "<fim_pad>"),  # Granite
    InfillTokens("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    InfillTokens(*(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end"))),  # DeepSeek
)


def infill_tokens(controls: Mapping[str, int]) -> InfillTokens | None:
    return next((each for each in _SPELLINGS if controls.keys() >= {each.prefix, each.suffix, each.middle}), None)


def end_tokens(tokenizer: Tokenizer, prompt: list[int]) -> frozenset[int]:
    """Those of any answer. After a middle, also those with which a model would go on to another file."""
    controls = tokenizer.control_tokens
    tokens = infill_tokens(controls)
    if not tokens or prompt[-1] != controls[tokens.middle]:
        return tokenizer.end_tokens
    return tokenizer.end_tokens | {controls[each] for each in tokens if each in controls}


class SourceFile(NamedTuple):
    name: str
    text: str


class Infill(NamedTuple):
    prefix: str
    suffix: str
    other_files: Sequence[SourceFile] = ()

    def prompt(self, tokenizer: Tokenizer, context: Context) -> list[int]:
        tokens = infill_tokens(tokenizer.control_tokens)
        if not tokens:
            raise ColibriError("this model has no tokens for filling in the middle. Use a code model, or no suffix")
        plain = tokenizer.escape_controls
        if self.other_files and tokenizer.control_tokens.keys() >= {tokens.repository, tokens.file}:
            files = "".join(f"{tokens.file}{plain(name)}\n{plain(text)}" for name, text in self.other_files)
            before = f"{tokens.repository}project\n{files}{tokens.file}current\n"
        else:
            before = "".join(f"{plain(text)}\n\n" for _, text in self.other_files)
        text = f"{before}{tokens.prefix}{plain(self.prefix)}{tokens.suffix}{plain(self.suffix)}{tokens.middle}"
        return tokenizer.with_start(tokenizer.encode_rendered(text, context))
