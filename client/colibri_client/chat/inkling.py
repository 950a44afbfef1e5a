"""Inkling's format. A turn is a series of messages, and the marker that ends a header says what the message holds.

    <|message_model|><|content_thinking|>REASONING<|end_message|>
    <|message_model|><|content_text|>ANSWER<|end_message|>
    <|message_model|>NAME<|content_invoke_tool_json|>{"name":"NAME","args":{}}<|end_message|>

The prompt opens none of them, and `<|content_model_end_sampling|>` follows the last.
"""

import re

from colibri_client.chat.message_format import Header, MessageFormat

START, END = "<|message_model|>", "<|end_message|>"
THINKING, TEXT, CALL = "<|content_thinking|>", "<|content_text|>", "<|content_invoke_tool_json|>"

_MAY_BE_A_NAME = re.compile(r"[\w.:/-]*")


class InklingFormat(MessageFormat):
    start, end = START, END
    header_ends = restarts = (THINKING, TEXT, CALL)
    reasoning_label = THINKING
    no_reasoning = START + THINKING + END
    model_opens_turn = True

    def header(self, text: str) -> Header:
        if text.endswith(CALL):
            return Header(recipient=" ".join(text.removesuffix(CALL).split()))
        return Header(is_reasoning=text.endswith(THINKING))

    def split_unended(self, text: str, is_cut: bool) -> tuple[Header, str]:
        is_half_a_header = is_cut and _MAY_BE_A_NAME.fullmatch(text)
        return Header(), "" if is_half_a_header else text.strip()
