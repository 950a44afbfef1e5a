"""What a model can do beside plain text, going by its chat template and its tokens."""

from collections.abc import Mapping
from typing import NamedTuple

from colibri_client.chat.infill import infill_tokens
from colibri_client.chat.reasoning import REASONING_MARKERS
from colibri_client.chat.template import find_sources
from colibri_client.chat.tokenizer import Tokenizer
from colibri_client.chat.tools.choice import find_syntax


class Capabilities(NamedTuple):
    template: str
    named_tokens: Mapping[str, str]
    calls_tools: bool
    reasons: bool
    fills_middle: bool


def capabilities_of(documents: Mapping[str, str]) -> Capabilities:
    tokenizer = Tokenizer(documents)
    sources = find_sources(documents, tokenizer)
    template = sources.get("default", "")
    controls = tokenizer.control_tokens
    has_markers = any(closing in controls and closing in template for _, closing, _ in REASONING_MARKERS)
    return Capabilities(
        template,
        tokenizer.named_tokens,
        calls_tools=find_syntax(sources.get("tool_use", template)) is not None,
        reasons=has_markers or tokenizer.message_format is not None,
        fills_middle=infill_tokens(controls) is not None,
    )
