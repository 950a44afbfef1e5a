"""Which syntax a model uses, and the grammar that holds it to a request's choice of tools."""

from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from colibri_client.chat.harmony import HarmonyFormat
from colibri_client.chat.messages import Tool, Toolset
from colibri_client.chat.tokenizer import DSML, Tokenizer
from colibri_client.chat.tools.arguments import free_values_of, objects_of, properties_of
from colibri_client.chat.tools.gemma import Gemma
from colibri_client.chat.tools.glm import Glm
from colibri_client.chat.tools.harmony import Harmony
from colibri_client.chat.tools.inkling import Inkling
from colibri_client.chat.tools.invoke import Dsml, DsmlV4, MiniMax
from colibri_client.chat.tools.json_calls import DeepSeek, Granite, Hermes, Kimi, Mistral, MistralArgs
from colibri_client.chat.tools.qwen_coder import QwenCoder
from colibri_client.chat.tools.syntax import ANY_TEXT, GAP, MessageSyntax, Rules, ToolSyntax
from colibri_client.grammar.json_types import Schema
from colibri_client.grammar.lark import check_grammar
from colibri_client.grammar.matcher import GrammarError
from colibri_client.grammar.schemas import COMBINATORS, check_references, enforceable, standing_alone
from colibrid.common.errors import ColibriError

# By what a chat template spells. The first that is found counts.
_SYNTAX_BY_MARKER: dict[str, type[ToolSyntax]] = {
    "<|channel|>commentary": Harmony,
    Inkling.opening: Inkling,
    DSML: Dsml,
    "<arg_key>": Glm,
    "<function=": QwenCoder,
    "[ARGS]": MistralArgs,
    **{syntax.opening: syntax for syntax in (Gemma, Granite, DeepSeek, Kimi, MiniMax, Mistral, Hermes)},
}


def find_syntax(template: str) -> type[ToolSyntax] | None:
    if DSML in template and "tool_calls>" in template:  # templates put its tags together from parts
        return DsmlV4
    return next((syntax for marker, syntax in _SYNTAX_BY_MARKER.items() if marker in template), None)


def syntax_of(template: str, controls: Mapping[str, int]) -> ToolSyntax:
    if syntax := find_syntax(template):
        return syntax(template, controls)
    raise ColibriError(
        "this model's chat template has no syntax for tool calls that we know. Leave out the tools, or set another "
        "template with `colibrid add PATH --chat-template FILE`"
    )


def _closed(form: Schema) -> Schema:
    """A tool that names its arguments takes no others, unless it says so."""
    if "properties" not in form or free_values_of(form) is not None:
        return form | {"type": "object"}
    properties = {name: value for name, value, _ in properties_of(form)}
    return {"additionalProperties": False, **form, "type": "object", "properties": properties}


def _enforceable(tool: Tool) -> Tool:
    schema = tool.parameters or {"properties": {}}
    try:
        check_references(schema)
        if schema.keys().isdisjoint(("$ref", *COMBINATORS)):
            schema = _closed(schema)
        else:
            schema = standing_alone({"anyOf": list(map(_closed, objects_of(schema)))}, schema)
        # An agent gathers its tools from others, and can't mend their schemas.
        return replace(tool, parameters=enforceable(schema, tool.is_strict, forgives_mistakes=True))
    except GrammarError as error:
        raise GrammarError(f"the tool {tool.name!r:.100}: {error}") from error


def _embedded(answer: str | None) -> str:
    return f"%lark {{\n{answer}\n}}" if answer else ANY_TEXT


def _turn(syntax: MessageSyntax, calls: str | None, answer: str | None, is_continued: bool) -> str:
    return syntax.continued_rule(calls) if is_continued else syntax.turn_rule(calls, answer)


def answer_in_messages(tokenizer: Tokenizer, answer: str) -> str:
    """The grammar for a turn of messages that calls nothing, from that for its answer's text."""
    syntax = Harmony if isinstance(tokenizer.message_format, HarmonyFormat) else Inkling
    return f"start: {syntax('', tokenizer.control_tokens).turn_rule(None, _embedded(answer))}"


def _grammar(syntax: ToolSyntax, toolset: Toolset, answer: str | None, is_continued: bool = False) -> str:
    rules = Rules()
    tools = [_enforceable(tool) for tool in toolset.tools if toolset.only in (None, tool.name)]
    call = rules.any_of([rules.add(syntax.call_rule(rules, tool)) for tool in tools])
    calls = rules.add(syntax.calls_rule(call, toolset.is_parallel))
    if isinstance(syntax, MessageSyntax):
        starts = [_turn(syntax, calls, None if toolset.choice == "required" else _embedded(answer), is_continued)]
    elif toolset.choice == "required":
        starts = [f"{GAP} {calls}"]
    elif answer:
        starts = [f"{GAP} {calls}", _embedded(answer)]
    else:
        after_calls = ANY_TEXT if syntax.has_text_after_calls else ""
        starts = [f"{ANY_TEXT} ({calls} {after_calls})?"]
        starts += syntax.spelled_rules(rules, tools, call, toolset.is_parallel)
    return "\n".join([f"start: {' | '.join(starts)}", *rules.lines])


def grammar_for(syntax: ToolSyntax, toolset: Toolset, answer: str | None, is_continued: bool = False) -> str | None:
    """`answer` is the grammar for an answer that calls nothing. One that `is_continued` was begun by the prompt.

    A grammar fixes the order of the arguments, so a model that can be trusted to write a call gets none unasked.
    """
    if toolset.choice == "none" and isinstance(syntax, MessageSyntax):
        return f"start: {_turn(syntax, None, _embedded(answer), is_continued)}"
    if toolset.choice == "none":
        return answer or f"start: {ANY_TEXT}"  # text holds no control token
    if toolset.choice == "required" or answer or any(tool.is_strict for tool in toolset.tools):
        return _grammar(syntax, toolset, answer, is_continued)
    with suppress(GrammarError):  # nobody asked for these schemas to be enforced
        return check_grammar(_grammar(syntax, toolset, None)) if syntax.needs_grammar else None
    return None


def declared_tools(syntax: ToolSyntax, toolset: Toolset) -> list[Tool]:
    """Tools that may not be called stay in the prompt, to keep its prefix, unless only hiding them prevents a call."""
    can_forbid = syntax.opening in syntax.tokens and not syntax.spelled_openings
    return toolset.tools if can_forbid or toolset.choice != "none" else []
