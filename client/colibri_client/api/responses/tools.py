"""The tools of a request, as the plain functions that a chat template knows.

A tool in a namespace gets the namespace's name before its own. A custom tool, which takes free text, becomes a function
with that text as its one argument.
"""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from colibri_client.api.bodies import convert
from colibri_client.api.generation_request import Json, checked_toolset
from colibri_client.chat.messages import MAX_TOOLS, Tool, Toolset
from colibri_client.grammar.json_types import Schema
from colibrid.common.errors import ColibriError

CUSTOM_ARGUMENT = "input"


def function_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class DeclaredTool(NamedTuple):
    """A tool as the request names it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class _TextFormat(Struct):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    def schema(self) -> Schema:
        if self.type == "text":
            return {"type": "string"}
        if self.syntax == "regex":
            return {"type": "string", "pattern": f"^(?:{self.definition})$"}
        return {"type": "string", "description": f"Plain text that follows this Lark grammar:\n{self.definition}"}


class _Tool(Struct):
    type: Literal["function", "custom", "namespace"]
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: _TextFormat | None = None
    tools: list[Json] = []

    def function(self, namespace: str | None) -> Tool:
        name = function_name(namespace, self.name)
        if self.type == "function":
            return Tool(name, self.description or "", self.parameters or {}, bool(self.strict))
        text = (self.format or _TextFormat()).schema()
        parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        return Tool(name, self.description or "", parameters, is_strict="pattern" in text)


class _Named(Struct):
    name: str = ""  # A built-in tool has none.
    namespace: str | None = None


class ToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Named] = []


def _flattened(given: list[Json], namespace: str | None = None) -> Iterator[tuple[DeclaredTool, Tool]]:
    for each in given:
        kind = str(each.get("type"))
        if kind.startswith("web_search"):  # Codex always offers it, and a model may always do without
            continue
        if kind not in ("function", "custom", "namespace"):
            raise ColibriError(f"the built-in tool {kind!r:.100} is not supported. Give each tool a schema")
        tool = convert(each, _Tool, "a tool")
        if kind == "namespace":
            yield from _flattened(tool.tools, function_name(namespace, tool.name))
        else:
            yield DeclaredTool(tool.name, namespace, kind == "custom"), tool.function(namespace)


def declared_by_function(given: list[Json]) -> dict[str, DeclaredTool]:
    return {function.name: declared for declared, function in _flattened(given)}


def toolset_of(
    given: list[Json], choice: Literal["auto", "none", "required"] | ToolChoice, is_parallel: bool
) -> Toolset | None:
    tools = [function for _, function in _flattened(given)]
    if len(tools) > MAX_TOOLS:
        raise ColibriError(f"there are {len(tools)} tools; the limit is {MAX_TOOLS}")
    if isinstance(choice, str):
        return checked_toolset(Toolset(tools, choice, None, is_parallel))
    if choice.type != "allowed_tools":
        only = function_name(choice.namespace, choice.name)
        return checked_toolset(Toolset(tools, "required", only, is_parallel=False))
    allowed = {function_name(each.namespace, each.name) for each in choice.tools}
    return checked_toolset(Toolset([tool for tool in tools if tool.name in allowed], choice.mode, None, is_parallel))
