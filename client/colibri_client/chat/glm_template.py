"""A chat template for GLM-5, since colibri's containers come without one."""

import logging

log = logging.getLogger(__name__)

FAMILY = "glm_moe_dsa"
REPOSITORY = "zai-org/GLM-5.2-FP8"

# Turns have no separator and no end marker. Earlier reasoning is left out, as in the official template.
PLAIN_TURNS = """\
[gMASK]<sop>
{%- set is_thinking = enable_thinking | default(true) %}
{%- if is_thinking %}<|system|>Reasoning Effort: Max{% endif %}
{%- for message in messages %}
{%- if message.role == "assistant" %}<|assistant|><think></think>{{ message.content | trim }}
{%- elif message.role == "user" %}<|user|>{{ message.content }}
{%- elif message.role == "system" %}<|system|>{{ message.content }}
{%- else %}{{ raise_exception("it knows only system, user and assistant turns") }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|><think>{% if not is_thinking %}</think>{% endif %}{% endif %}"""


def find() -> str:
    from colibrid.hub.checkpoint import cached_document

    if official := cached_document(REPOSITORY, "chat_template.jinja"):
        log.warning("This model has no chat template, so that of %s is used.", REPOSITORY)
        return official
    log.warning(
        "Warning: this model has no chat template, and that of %s can't be downloaded. Using our own, which knows "
        "plain turns only. `colibrid add PATH --chat-template FILE` sets another.",
        REPOSITORY,
    )
    return PLAIN_TURNS
