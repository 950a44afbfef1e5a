"""The model's own tokenizer."""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
import tokenizers
from tokenizers import normalizers
from tokenizers.decoders import DecodeStream

from colibri_client.chat.context import Context
from colibri_client.chat.harmony import HarmonyFormat
from colibri_client.chat.inkling import InklingFormat
from colibrid.common.documents import parse_json
from colibrid.common.end_tokens import END_TOKENS
from colibrid.common.errors import ColibriError
from colibrid.formats.sentence_transformers import transformer_module
from colibrid.formats.tiktoken import TIKTOKEN_FILE, tokenizer_from_tiktoken

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_PROMPT_CHARACTERS = 1 << 24  # several times the text of a million tokens
# Encoding takes some 200 bytes of memory for each character, so a long text is first counted in pieces.
_PIECE_CHARACTERS = 1 << 15
_TOKENS_PER_CUT = 128  # more than a cut can add, even through a control token's name
_MAX_SPARSE_CHARACTERS = 1 << 19  # that are searched for enough tokens to fill a short context

DSML = "\uff5cDSML\uff5c"  # a token within each tag of the tool calls of DeepSeek V3.2 and V4
_MESSAGE_FORMATS = (InklingFormat(), HarmonyFormat())
# Unicode keeps these two for a program's own use. They bracket the index of a control token that a user typed.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_ESCAPED = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")


class _Config(msgspec.Struct):
    model_type: str = ""
    eos_token_id: int | list[int] | None = None


def has_vocabulary(documents: Mapping[str, str]) -> bool:
    return "tokenizer.json" in documents or TIKTOKEN_FILE in documents


def check_text(text: str) -> None:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ColibriError(f"the prompt has {len(text)} characters; the limit is {MAX_PROMPT_CHARACTERS}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ColibriError("the prompt is not valid UTF-8") from error


def _encode(tokenizer: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    """Only a batch is encoded without the GIL, which a server needs meanwhile."""
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def _refuse_early(text: str, encode: Callable[[str], list[int]], context: Context | None) -> None:
    """If a long text can't fit, find that out after encoding little more than would fit."""
    if context is None or len(text) <= _PIECE_CHARACTERS:
        return
    at_least = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        if at_least + 4 * (len(text) - start) <= context.tokens:  # the rest fits even at a token for each byte
            return
        at_least += len(encode(text[start : start + _PIECE_CHARACTERS])) - _TOKENS_PER_CUT
        context.require_fit(at_least, is_exact=False)


class Tokenizer:
    def __init__(self, documents: Mapping[str, str]) -> None:
        if not has_vocabulary(documents):
            raise ColibriError(
                "the model's folder has no tokenizer.json. Copy its own there: `colibrid list` shows where"
            )
        self._source = (
            documents["tokenizer.json"] if "tokenizer.json" in documents else tokenizer_from_tiktoken(documents)
        )
        self._tokenizer = self._parse(self._source)
        added = self._tokenizer.get_added_tokens_decoder()
        # A head may have padding rows past the last token.
        self.size: int = max(self._tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        self.family = parse_json(documents.get("config.json", "{}"), _Config, "config.json").model_type
        self.settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            self.settings |= parse_json(documents.get(name, "{}"), dict[str, Any], name)
        self._set_casing(documents)
        self.named_tokens = {
            key: text
            for key, value in self.settings.items()
            if key.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }
        # Tags such as <think> and [THINK] steer the model too, though they aren't always marked special.
        is_tag = re.compile(rf"<.+>|\[/?[A-Z_]+]|{DSML}").fullmatch
        self.control_tokens = {t.content: id for id, t in added.items() if t.special or is_tag(t.content)}
        self.message_format = next((x for x in _MESSAGE_FORMATS if x.markers <= self.control_tokens.keys()), None)
        self.end_tokens = self._find_end_tokens(documents)
        self.end_texts = tuple(text for text, token in self.control_tokens.items() if token in self.end_tokens)
        self.start_tokens = self._find_start_tokens()
        self._secret = secrets.token_hex(16)
        self._escapable = [_OPEN, *sorted(self.control_tokens, key=len, reverse=True)]
        self._escapes = {text: f"{_OPEN}{index}{_CLOSE}" for index, text in enumerate(self._escapable)}
        self._any_escapable = re.compile("|".join(map(re.escape, self._escapable)))
        self._any_control = re.compile("|".join(map(re.escape, self._escapable[1:])) or "(?!)")

    @staticmethod
    def _parse(source: str) -> tokenizers.Tokenizer:
        try:
            tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing more specific
            raise ColibriError(f"tokenizer.json: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _set_casing(self, documents: Mapping[str, str]) -> None:
        """Two other files overrule tokenizer.json: one in transformers' BERT, and one in sentence-transformers."""
        normalizer = self._tokenizer.normalizer
        is_bert = self.settings.get("tokenizer_class") in ("BertTokenizer", "BertTokenizerFast")
        if is_bert and isinstance(normalizer, normalizers.BertNormalizer):
            normalizer.lowercase = bool(self.settings.get("do_lower_case", True))
        if transformer_module(documents).do_lower_case:
            self._tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [normalizer])])

    def _find_end_tokens(self, documents: Mapping[str, str]) -> frozenset[int]:
        """Three files name them, and any one may be the only one that is right, or none."""
        ends = {self._tokenizer.token_to_id(self.named_tokens.get("eos_token", ""))}
        ends.update(self.control_tokens.get(text) for text in END_TOKENS)
        for name in ("config.json", "generation_config.json"):
            given = parse_json(documents.get(name, "{}"), _Config, name).eos_token_id
            ends.update(given if isinstance(given, list) else [given])
        if self.message_format:  # some files name the end of a message, though the turn goes on
            ends.discard(self.control_tokens[self.message_format.end])
        return frozenset(end for end in ends if end is not None)

    def _find_start_tokens(self) -> list[int]:
        """What the model wants before every text: usually one token, or none."""
        sample = self._tokenizer.encode("a")
        if added := sample.ids[: len(list(itertools.takewhile(bool, sample.special_tokens_mask)))]:
            return list(added)
        # Gemma's tokenizer leaves it to the chat template, though the model is lost without it in any text.
        is_wanted = self.settings.get("add_bos_token") is True or self.family.startswith("gemma")
        start = self._tokenizer.token_to_id(self.named_tokens.get("bos_token", ""))
        return [start] if is_wanted and start is not None else []

    def with_start(self, tokens: list[int]) -> list[int]:
        """With the start tokens exactly once, whether the text spelled them or not."""
        start, skipped = self.start_tokens, 0
        while start and tokens[skipped : skipped + len(start)] == start:
            skipped += len(start)
        return start + tokens[skipped:]

    def encode_raw(self, text: str, context: Context | None = None, adds_start: bool = True) -> list[int]:
        """The caller writes the control tokens. With a context, a text that is far too long for it is refused."""
        check_text(text)
        _refuse_early(text, lambda piece: _encode(self._tokenizer, [piece])[0], context)
        tokens = _encode(self._tokenizer, [text])[0]
        return self.with_start(tokens) if adds_start else tokens

    def encode_start(self, text: str, tokens: int) -> tuple[tokenizers.Encoding, bool]:
        """For `framed`. Of a long text, only so much that more than `tokens` are right. Also returns if that is all."""
        check_text(text)
        size = _PIECE_CHARACTERS
        while True:
            [encoding] = self._tokenizer.encode_batch_fast([text[:size]], add_special_tokens=False)
            if size >= len(text) or len(encoding) > tokens + _TOKENS_PER_CUT:
                return encoding, size >= len(text)
            if size >= max(_MAX_SPARSE_CHARACTERS, 64 * tokens):
                raise ColibriError(
                    f"a text's first {size} characters are nearly all white space or unknown words. Shorten it"
                )
            size *= 4

    def framed(self, text: tokenizers.Encoding, second: tokenizers.Encoding | None = None) -> tokenizers.Encoding:
        """With the special tokens that the model wants around a text or a pair, such as [CLS] and [SEP]."""
        return self._tokenizer.post_process(text, second)

    def framing_tokens(self, is_pair: bool) -> int:
        return int(self._tokenizer.num_special_tokens_to_add(is_pair))

    def encode_plain(self, text: str) -> list[int]:
        """With no control token at all."""
        return self.encode_rendered(self.escape_controls(text))

    def escape_controls(self, text: str) -> str:
        """Hide whatever spells a control token, so that `encode_rendered` keeps it as plain text."""
        return self._any_escapable.sub(lambda match: self._escapes[match[0]], text)

    def encode_rendered(self, text: str, context: Context | None = None) -> list[int]:
        """A chat template's output, in which the messages were escaped."""
        check_text(text)
        _refuse_early(text, self._encode_rendered, context)
        return self._encode_rendered(text)

    def _encode_rendered(self, text: str) -> list[int]:
        if _OPEN not in text:
            return _encode(self._tokenizer, [text])[0]
        # In one piece, since some tokenizers treat a text's start unlike the rest.
        hidden = self._any_control.sub(lambda match: self._secret_name(self.control_tokens[match[0]]), text)
        return _encode(self._with_secret_names, [_ESCAPED.sub(lambda x: self._escapable[int(x[1])], hidden)])[0]

    def _secret_name(self, token: int) -> str:
        return f"{_OPEN}x{self._secret}{token}{_CLOSE}"

    @functools.cached_property
    def _with_secret_names(self) -> tokenizers.Tokenizer:
        """Control tokens get names that nobody can guess, so that their usual ones are plain text."""
        source = json.loads(self._source)
        model, vocabulary = source["model"], source["model"]["vocab"]
        pairs = (each.split(" ") if isinstance(each, str) else each for each in model.get("merges", []))
        model["merges"] = [pair for pair in pairs if self.control_tokens.keys().isdisjoint([*pair, "".join(pair)])]
        for token in source["added_tokens"]:
            if token["content"] in self.control_tokens:
                hidden = self._secret_name(self.control_tokens[token["content"]])
                if token["content"] in vocabulary:
                    vocabulary[hidden] = vocabulary.pop(token["content"])
                token["content"] = hidden
        return self._parse(json.dumps(source))

    @functools.cached_property
    def guidance(self) -> "LLTokenizer":
        """For grammars, and for a token's bytes. It takes about half a second to make."""
        from llguidance import LLTokenizer

        ends = sorted(token for token in self.end_tokens if token < self.size)
        try:
            return LLTokenizer(self._source_with_special_controls(), n_vocab=self.size, eos_token=ends or None)
        except ValueError as error:
            raise ColibriError(f"grammars and logprobs can't be used with this tokenizer: {error}") from error

    def _source_with_special_controls(self) -> str:
        """llguidance takes any `<tag>` for a control token, but a `[TAG]` only if it is marked special."""
        added = self._tokenizer.get_added_tokens_decoder()
        if all(added[token].special or text.startswith("<") for text, token in self.control_tokens.items()):
            return self._source
        source = json.loads(self._source)
        for token in source["added_tokens"]:
            token["special"] = token["content"] in self.control_tokens
        return json.dumps(source)

    def _runs(self, tokens: list[int]) -> list[list[int]]:
        """Cut into runs of control tokens and runs of text."""
        controls = set(self.control_tokens.values())
        return [list(run) for _, run in itertools.groupby(tokens, controls.__contains__)]

    def reuse_token_ids(self, tokens: list[int], earlier: list[int]) -> list[int]:
        """Keep the earlier ids where the text is the same. A model may tokenize its own text unlike the tokenizer."""
        runs = self._runs(tokens)
        controls = set(self.control_tokens.values())
        for index, (new, old) in enumerate(zip(runs, self._runs(earlier), strict=False)):
            if new != old:
                texts = set(map(self.decode, (new, old)))
                if len(texts) > 1 or {new[0], old[0]} & controls or max(old) >= self.size:
                    break
                runs[index] = old
        return [token for run in runs for token in run]

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def text_stream(self, is_continuing: bool = False) -> Callable[[int], str]:
        """Feed it tokens, and it returns whole characters only. Some decoders drop a text's first space."""
        before = _encode(self._tokenizer, ["."])[0]
        stream = DecodeStream(before if is_continuing else None, skip_special_tokens=True)

        def step(token: int) -> str:
            nonlocal stream
            try:
                return stream.step(self._tokenizer, token) or ""
            except Exception:  # a stray byte has spoilt a run of byte tokens, some of which are already shown
                stream = DecodeStream(before, skip_special_tokens=True)
                return "\ufffd" + (stream.step(self._tokenizer, token) or "")

        return step
