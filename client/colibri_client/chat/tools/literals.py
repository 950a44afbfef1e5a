"""Reading a value that a model wrote in JSON, in Python's spelling, in Gemma's, or in a mixture of them."""

import json
import math
import re
import secrets
from typing import Any

# Put where an unfinished text breaks off. Within a string, it closes the string and all that is open around it.
CURSOR = f"~{secrets.token_hex(16)}"

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?|" + "|".join(_WORDS))
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""", re.DOTALL)
_ESCAPE_OR_QUOTE = re.compile(r'\\U[0-9a-fA-F]{8}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.|"', re.DOTALL)
_BARE_KEY = re.compile(r"[^{}\[\],:=]+")


def _as_in_json(escape: re.Match[str]) -> str:
    text = escape[0]
    if text == '"':
        return '\\"'
    if text == "\\'":
        return "'"
    if text[1] in "xU" and len(text) > 2:
        return json.dumps(chr(int(text[2:], 16)))[1:-1]
    if len(text) == 2 and text[1] not in '"\\/bfnrt':  # as in Python, the backslash of "\d" stays
        return "\\" + text
    return text


class _Parser:
    def __init__(self, text: str, quote: str | None) -> None:
        self._text = text
        self._quote = quote
        self.position = 0
        self._is_at_cursor = False

    def _skip(self, *wanted: str) -> bool:
        """Go past any white space, and past one of these if it is next."""
        self._match(_SPACE)
        found = next((each for each in wanted if self._text.startswith(each, self.position)), "")
        self.position += len(found)
        return bool(found)

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self.position)
        if not found:
            raise ValueError(f"no value at {self.position}")
        self.position = found.end()
        return found[0]

    def _up_to_cursor(self) -> str:
        """The rest of a string that has no end yet."""
        text = self._text[self.position : self._text.index(CURSOR, self.position)]
        self.position = len(self._text)
        self._is_at_cursor = True
        return text + CURSOR

    def _string(self) -> str | None:
        if self._quote and self._skip(self._quote):
            start = self.position
            end = self._text.find(self._quote, start)
            if end < 0:
                return self._up_to_cursor()
            self.position = end + len(self._quote)
            return self._text[start:end]
        self._skip()
        if not self._text.startswith(("'", '"'), self.position):
            return None
        if quoted := _QUOTED.match(self._text, self.position):
            self.position = quoted.end()
            text = quoted[0][1:-1]
        else:
            text = self._up_to_cursor()[1:]
        escaped = _ESCAPE_OR_QUOTE.sub(_as_in_json, text)
        return str(json.loads(f'"{escaped}"', strict=False))  # models put bare line breaks in strings

    def _pair(self) -> tuple[str, Any]:
        key = self._string()
        if key is None:
            key = self._match(_BARE_KEY).strip()
        if not self._skip(":", "="):
            raise ValueError(f"no colon at {self.position}")
        return key, self.value()

    def _members(self, closing: str, are_pairs: bool) -> list[Any]:
        members: list[Any] = []
        while not self._skip(closing):
            members.append(self._pair() if are_pairs else self.value())
            if self._is_at_cursor:
                break
            if not self._skip(",") and not self._text.startswith(closing, self.position):
                raise ValueError(f"no comma at {self.position}")
        return members

    def value(self) -> Any:
        string = self._string()
        if string is not None:
            return string
        if self._skip("{"):
            return dict(self._members("}", are_pairs=True))
        if self._skip("["):
            return self._members("]", are_pairs=False)
        word = self._match(_SCALAR)
        if word in _WORDS:
            return _WORDS[word]
        number = json.loads(word)
        if isinstance(number, float) and not math.isfinite(number):
            raise ValueError(f"{word} is too large")
        return number


def first_literal(text: str, quote: str | None = None) -> tuple[Any, str]:
    """The value that it starts with, and the text after that. Between two of `quote`, a string has no escapes."""
    parser = _Parser(text, quote)
    try:
        return parser.value(), text[parser.position :]
    except (RecursionError, OverflowError) as error:
        raise ValueError(text[:100]) from error


def literal(text: str, quote: str | None = None) -> Any:
    """Raises ValueError unless all of the text is one value."""
    value, rest = first_literal(text, quote)
    if rest.strip():
        raise ValueError(f"text follows the value: {rest:.20}")
    return value
