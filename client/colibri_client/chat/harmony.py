"""Harmony, gpt-oss's format. A turn is a series of messages, each with a header that names its channel.

    <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER<|return|>

A call has `to=functions.NAME` before or after its channel, has JSON for its text, and ends with `<|call|>`.
"""

import re

from colibri_client.chat.message_format import Header, MessageFormat

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
NEXT_MESSAGE = f"{END}{START}assistant"

# What a header may hold, in order. Where a model leaves out the marker that ends one, the text begins after this.
_HEADER = re.compile(
    r"\s*(?:assistant)?(?: ?to=[^\s<{]+)?"
    r"(?:\s*<\|channel\|>\s*(?:analysis|commentary|final)?(?: ?to=[^\s<{]+)?(?: ?<\|constrain\|>)?(?: ?json\b)?)?\s*"
)
_HEADER_WORDS = ("assistant", "analysis", "commentary", "final", "to=", "json")


class HarmonyFormat(MessageFormat):
    start, end = START, END
    header_ends = (MESSAGE,)
    restarts = (CHANNEL,)
    optional = (CONSTRAIN,)
    reasoning_label, before_label = "analysis", CHANNEL
    no_reasoning = f"{CHANNEL}analysis{MESSAGE}{NEXT_MESSAGE}"

    def header(self, text: str) -> Header:
        recipient = re.search(r"\bto=(?:functions\.)?([^\s<]+)", text)
        is_for_tool = recipient is not None and recipient[1] not in ("assistant", "user")
        is_analysis = re.search(rf"{re.escape(CHANNEL)}\s*analysis", text) is not None
        return Header(is_analysis, recipient[1] if recipient and is_for_tool else None)

    def split_unended(self, text: str, is_cut: bool) -> tuple[Header, str]:
        own = _HEADER.sub("", text, count=1)
        is_half_a_header = is_cut and any(word.startswith(own) for word in _HEADER_WORDS)
        return self.header(text.removesuffix(own)), "" if is_half_a_header else own
