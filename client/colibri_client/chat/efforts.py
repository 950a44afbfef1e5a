"""The reasoning effort that a template is given. Each knows only some, and may pass over the others without a word."""

from collections.abc import Mapping
from typing import NamedTuple

from colibri_client.chat import inkling
from colibri_client.chat.harmony import HarmonyFormat
from colibri_client.chat.tokenizer import DSML, Tokenizer

# For a template that refuses an effort. These are tried next.
NEAREST_EFFORTS = {"minimal": ["low"], "high": ["xhigh"], "xhigh": ["high"], "max": ["xhigh", "high"]}


class Efforts(NamedTuple):
    renamed: Mapping[str, str] = {}
    least: str | None = None  # for a request that turns reasoning off, if the template has no switch for that

    def choose(self, asked: object, think: bool | None) -> object:
        """None leaves it to the template."""
        if asked is None and think is False:
            return self.least
        return self.renamed.get(asked, asked) if isinstance(asked, str) else asked


_HARMONY = Efforts({"none": "low", "minimal": "low", "xhigh": "high", "max": "high"})
# By what a template spells, since one model_type may have several.
_EFFORTS_BY_MARKER = {
    # GLM-5.3 takes any other effort for its greatest.
    "['low', 'high'] else 'max'": Efforts({"none": "low", "minimal": "low", "medium": "high"}, least="low"),
    DSML: Efforts({"xhigh": "max"}),  # DeepSeek V4 takes any other for its least
    inkling.THINKING: Efforts(least="none"),
}


def efforts_of(template: str, tokenizer: Tokenizer) -> Efforts:
    if isinstance(tokenizer.message_format, HarmonyFormat):
        return _HARMONY
    return next((efforts for marker, efforts in _EFFORTS_BY_MARKER.items() if marker in template), Efforts())
