"""Which syntax a model uses, and the grammar that holds it to a request's choice of tools."""

from collections.abc import Mapping
from contextlib import suppress

from colibri_client.generation.grammars import check_grammar
from colibri_client.generation.messages import Schema, Tool, Toolset
from colibri_client.generation.tools.json_calls import DeepSeek, Granite, Hermes, Mistral
from colibri_client.generation.tools.syntax import ANY_TEXT, Rules, Syntax
from colibri_client.generation.tools.tagged_calls import Gemma, Glm, QwenCoder
from colibrid.errors import ColibriError

# By what a chat template spells. The first that is found counts.
_SIGNS: dict[str, type[Syntax]] = {
    "<arg_key>": Glm,
    "<function=": QwenCoder,
    **{syntax.opening: syntax for syntax in (Gemma, Granite, DeepSeek, Mistral, Hermes)},
}


def syntax_of(template: str, controls: Mapping[str, int]) -> Syntax:
    for sign, syntax in _SIGNS.items():
        if sign in template:
            return syntax(template, controls)
    raise ColibriError(
        "this model's chat template has no syntax for tool calls that we know. Leave out the tools, or set another "
        "template with `colibrid add PATH --chat-template FILE`"
    )


def _schema(tool: Tool) -> Schema:
    closed = {"additionalProperties": False} if "properties" in tool.parameters or not tool.parameters else {}
    return {"type": "object", **closed, **tool.parameters}


def _grammar(syntax: Syntax, toolset: Toolset, answer: str | None) -> str:
    rules, tools = Rules(), [tool for tool in toolset.tools if toolset.only in (None, tool.name)]
    call = rules.add(" | ".join(rules.add(syntax.call_rule(rules, tool, _schema(tool))) for tool in tools))
    before, between, after = map(syntax.literal, syntax.around)
    calls = f"{call} {f'({between} {call})*' * toolset.is_parallel} {after}"
    starts = [f"{before} {calls}"]
    if toolset.choice == "auto" and answer:
        starts.append(f"%lark {{\n{answer}\n}}")
    elif toolset.choice == "auto":
        rest = syntax.literal(syntax.around[0].removeprefix(syntax.opening))
        spelled = [f"{syntax.text_until(rules, opening)} {rest} {calls}" for opening in syntax.spelled_openings]
        starts = [f"{ANY_TEXT} ({starts[0]})?", *spelled]
    return "\n".join([f"start: {' | '.join(starts)}", *rules.lines])


def grammar_for(syntax: Syntax, toolset: Toolset, answer: str | None) -> str | None:
    """`answer` is the grammar for an answer that calls nothing.

    A grammar fixes the order of the arguments, so a model that can be trusted to write a call gets none unasked.
    """
    if toolset.choice == "none":
        return answer or f"start: {ANY_TEXT}"  # text holds no control token
    if toolset.choice == "required" or answer or any(tool.is_strict for tool in toolset.tools):
        return _grammar(syntax, toolset, answer)
    with suppress(ColibriError):  # nobody asked for these schemas to be enforced
        return check_grammar(_grammar(syntax, toolset, None)) if syntax.is_unreliable else None
    return None


def declared(syntax: Syntax, toolset: Toolset) -> list[Tool]:
    """Tools that may not be called stay in the prompt, to keep its prefix, unless only hiding them prevents a call."""
    can_forbid = syntax.opening in syntax.tokens and not syntax.spelled_openings
    return toolset.tools if can_forbid or toolset.choice != "none" else []
