"""Inkling's chat format on a tiny model of another family, with a small template of our own."""

import tokenizers

from colibri_client.chat.inkling import CALL, END, START, TEXT, THINKING
from tests.support import tiny

STOP = "<|content_model_end_sampling|>"
TAGS = [START, THINKING, TEXT, CALL, END, STOP, "<|message_system|>", "<|message_user|>", "<|message_tool|>"]
TEMPLATE = (
    "{% if tools %}<|message_system|><|content_text|>{{ tools | tojson }}<|end_message|>{% endif %}"
    "<|message_system|><|content_text|>Effort: {{ reasoning_effort | default('high') }}<|end_message|>"
    "{% for m in messages %}{% set start = '<|message_' ~ m.role | replace('assistant', 'model') ~ '|>' %}"
    "{% if m.reasoning_content %}{{ start }}<|content_thinking|>{{ m.reasoning_content }}<|end_message|>{% endif %}"
    "{% if m.content %}{{ start ~ m.name }}<|content_text|>{{ m.content }}<|end_message|>{% endif %}"
    "{% for call in m.tool_calls %}{{ start ~ call.function.name }}<|content_invoke_tool_json|>"
    "{{ {'name': call.function.name, 'args': call.function.arguments} | tojson(separators=(',', ':')) }}"
    "<|end_message|>{% endfor %}"
    "{% if m.role == 'assistant' %}<|content_model_end_sampling|>{% endif %}{% endfor %}"
)


def thought(text):
    return START + THINKING + text + END


def said(text):
    return START + TEXT + text + END


def called(name, arguments="{}"):
    return f'{START}{name}{CALL}{{"name":"{name}","args":{arguments}}}{END}'


def write_inkling(folder):
    """It has recurrent state, as Inkling does."""
    tiny.write_model(folder, **tiny.QWEN35 | {"vocab_size": 272, "max_position_embeddings": 2048})
    tokenizer = tokenizers.Tokenizer.from_str(tiny.tokenizer_json())
    tokenizer.add_special_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
