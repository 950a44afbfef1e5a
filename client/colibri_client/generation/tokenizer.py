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
from tokenizers.decoders import DecodeStream

from colibrid.documents import parse_json
from colibrid.errors import ColibriError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

MAX_PROMPT_CHARACTERS = 1 << 24  # several times the text of a million tokens

# Unicode keeps these two for a program's own use. They bracket the index of a control token that a user typed.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_DEFUSED = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")


class _Ends(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


def check_text(text: str) -> None:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ColibriError(f"the prompt has {len(text)} characters; the limit is {MAX_PROMPT_CHARACTERS}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ColibriError("the prompt is not valid UTF-8") from error


def _encode(tokenizer: tokenizers.Tokenizer, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
    """Only a batch is encoded without the GIL, which a server needs meanwhile."""
    return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]


class Tokenizer:
    def __init__(self, documents: Mapping[str, str]) -> None:
        if "tokenizer.json" not in documents:
            raise ColibriError(
                "the model's folder has no tokenizer.json. Copy its own there: `colibrid list` shows where"
            )
        self._source = documents["tokenizer.json"]
        self._tokenizer = self._parse(self._source)
        added = self._tokenizer.get_added_tokens_decoder()
        # A head may have padding rows past the last token.
        self.size: int = max(self._tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)
        self.settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            self.settings |= parse_json(documents.get(name, "{}"), dict[str, Any], name)
        self.named_tokens = {
            key: text
            for key, value in self.settings.items()
            if key.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }
        self.end_tokens = self._find_end_tokens(documents)
        # Tags such as <think> steer the model too, though they aren't marked special.
        self.controls = {t.content: id for id, t in added.items() if t.special or re.fullmatch("<.+>", t.content)}
        self._defusable = [_OPEN, *sorted(self.controls, key=len, reverse=True)]
        self._stand_ins = {text: f"{_OPEN}{index}{_CLOSE}" for index, text in enumerate(self._defusable)}
        self._any_defusable = re.compile("|".join(map(re.escape, self._defusable)))

    @staticmethod
    def _parse(source: str) -> tokenizers.Tokenizer:
        try:
            tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing more specific
            raise ColibriError(f"tokenizer.json: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _find_end_tokens(self, documents: Mapping[str, str]) -> frozenset[int]:
        """Three files name them, and any one may be the only one that is right."""
        ends = {self._tokenizer.token_to_id(self.named_tokens.get("eos_token", ""))}
        for name in ("config.json", "generation_config.json"):
            given = parse_json(documents.get(name, "{}"), _Ends, name).eos_token_id
            ends.update(given if isinstance(given, list) else [given])
        return frozenset(end for end in ends if end is not None)

    def encode_raw(self, text: str) -> list[int]:
        """The caller writes the control tokens."""
        check_text(text)
        return _encode(self._tokenizer, [text], add_special_tokens=True)[0]

    def encode_plain(self, text: str) -> list[int]:
        """With no control token at all."""
        return self.encode_rendered(self.defuse(text))

    def defuse(self, text: str) -> str:
        """Hide whatever spells a control token, so that `encode_rendered` keeps it as plain text."""
        return self._any_defusable.sub(lambda match: self._stand_ins[match[0]], text)

    def encode_rendered(self, text: str) -> list[int]:
        """A chat template's output, in which the messages were defused."""
        check_text(text)
        if _OPEN not in text:
            return _encode(self._tokenizer, [text])[0]
        tokens = []
        controls = "|".join(map(re.escape, self._defusable[1:])) or "(?!)"
        for index, part in enumerate(re.split(f"({controls})", text)):
            if index % 2:
                tokens.append(self.controls[part])
            else:
                typed = _DEFUSED.sub(lambda match: self._defusable[int(match[1])], part)
                tokens += _encode(self._without_controls, [typed])[0]
        return tokens

    @functools.cached_property
    def _without_controls(self) -> tokenizers.Tokenizer:
        """Control tokens get names that nobody can guess. If they went, other added tokens would lose their ids."""
        source, secret = json.loads(self._source), secrets.token_hex(16)
        model, vocabulary = source["model"], source["model"]["vocab"]
        pairs = (each.split(" ") if isinstance(each, str) else each for each in model.get("merges", []))
        model["merges"] = [pair for pair in pairs if self.controls.keys().isdisjoint([*pair, "".join(pair)])]
        for token in source["added_tokens"]:
            if token["content"] in self.controls:
                hidden = f"{_OPEN}{secret}{token['id']}{_CLOSE}"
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
            return LLTokenizer(self._source, n_vocab=self.size, eos_token=ends or None)
        except ValueError as error:
            raise ColibriError(f"grammars and logprobs can't be used with this tokenizer: {error}") from error

    @functools.cached_property
    def line_breaks(self) -> list[int]:
        return [tokens[0] for tokens in _encode(self._tokenizer, ["\n", "\n\n"]) if len(tokens) == 1]

    def _stretches(self, tokens: list[int]) -> list[list[int]]:
        controls = set(self.controls.values())
        return [list(stretch) for _, stretch in itertools.groupby(tokens, controls.__contains__)]

    def as_before(self, tokens: list[int], earlier: list[int]) -> list[int]:
        """Keep the earlier ids where they spell the same: a model may cut its text unlike the tokenizer."""
        stretches, controls = self._stretches(tokens), set(self.controls.values())
        for index, (new, old) in enumerate(zip(stretches, self._stretches(earlier), strict=False)):
            if new != old:
                texts = set(map(self.spell, (new, old)))
                if len(texts) > 1 or {new[0], old[0]} & controls or max(old) >= self.size:
                    break
                stretches[index] = old
        return [token for stretch in stretches for token in stretch]

    def spell(self, tokens: list[int]) -> str:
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
