"""Qwen3-Coder writes a function and its parameters in plain tags. The markers around them are often left out."""

import json
import re

from colibri_client.chat.messages import Call, Tool
from colibri_client.chat.tools.arguments import free_values_of, objects_of, parameter_names
from colibri_client.chat.tools.bare_values import ANY_NAME, arguments_of, value_rules
from colibri_client.chat.tools.literals import CURSOR, first_literal
from colibri_client.chat.tools.syntax import (
    ANY_TEXT,
    GAP,
    BareText,
    ParsedCalls,
    Rules,
    Schemas,
    ToolSyntax,
    before_tags,
)
from colibri_client.grammar.json_types import Schema

_FUNCTION = re.compile(r"<function=([^>\n]*)>")
_FUNCTION_END = re.compile(r"(?:\s*</parameter>)*\s*(?:</function>|(?=<function=))")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]*)>")

# Where a value may end. Within a line these tags are the value's own, unless the value began on its tag's line too.
_CLOSED_IN_LINES = (
    r"\n</parameter>(?=\s*(?:<parameter=|</?function[=>]))|</parameter>(?=\n\s*(?:<parameter=|</function>))"
)
_CLOSED_INLINE = r"\n?</parameter>(?=\s*(?:<parameter=|</function>))"
# These end a value only if the parameter is one that may come next, or if the function really is over.
_DOUBTFUL = r"(?:\n|</parameter>)[ \t]*(?=<parameter=(?P<next>[^>\n]*)>)|\n(?P<last>(?=</function>))"
_ENDS_IN_LINES, _ENDS_INLINE = (re.compile(f"{each}|{_DOUBTFUL}") for each in (_CLOSED_IN_LINES, _CLOSED_INLINE))

# The same for a grammar: text that has gone past a place where it would have been read as ending.
_PAST_AN_END = (
    r"/(?s:.*(\n[ \t]*<parameter=.|<\/parameter>\s*<parameter=.|\n<\/parameter>\s*<function=|"
    r"\n<\/function>\s*<function=|<\/parameter>\s*<\/function>(\n.|[^\n])).*)/"
)
_ENDS_FUNCTION = r"/(?s:.*<\/parameter>\s*<\/function>.*)/"


class QwenCoder(ToolSyntax):
    opening = "<tool_call>"
    closing = "</tool_call>"
    other_endings = ("</function>",)

    def headers(self, names: list[str]) -> list[str]:
        return [f"<function={name}>" for name in names]

    def parse(self, text: str, schemas: Schemas, is_final: bool) -> ParsedCalls:
        start = len(text) - len(text.lstrip())
        while text.startswith(opening := self.marked(self.opening), start):
            start = len(text) - len(text[start + len(opening) :].lstrip())
        function = _FUNCTION.match(text, start)
        if not function:
            return super().parse(text, schemas, is_final)  # as Qwen3 would write it
        name = self.without_markers(function[1]).strip()
        if name not in schemas:
            raise ValueError(name)
        body = text[function.end() :]
        if is_final and "</function>" not in body:
            whole = self.trimmed(body)
            if body.rstrip().endswith(self.marked(self.closing)) or whole.endswith("</parameter>"):
                body = body.rstrip().removesuffix(self.marked(self.closing)).removesuffix("\n") + "\n</function>"
        if body.lstrip().startswith("{"):
            arguments, body = first_literal(body)
        else:
            arguments, body = self._parameters(body, schemas, name, is_final)
        end = _FUNCTION_END.match(body)
        if not end:
            raise ValueError(body)
        return ParsedCalls([Call(name, arguments)], body[end.end() :])

    def up_to_cursor(self, text: str) -> str:
        last = _PARAMETER.match(text, max(text.rfind("<parameter="), 0))
        if not last:
            return super().up_to_cursor(text)
        start = last.end() + text.startswith("\n", last.end())
        tags = ["</parameter>", "<parameter=", "</function>", self.marked(self.closing)]
        return f"{before_tags(text, start, tags)}{CURSOR}\n</parameter>\n</function>"

    def _parameters(self, body: str, schemas: Schemas, name: str, is_final: bool) -> tuple[dict[str, BareText], str]:
        """With the text that follows them."""
        arguments = dict[str, BareText]()
        position = 0
        names = parameter_names(schemas[name])
        while parameter := _PARAMETER.match(body, position):
            start = parameter.end()
            key = parameter[1].strip()
            ends = list((_ENDS_IN_LINES if body.startswith("\n", start) else _ENDS_INLINE).finditer(body, start))
            for end in ends:
                other = end["next"]
                if other is not None:
                    if other != key and other not in arguments and (names is None or other in names):
                        break
                elif end["last"] is None or self._is_function_over(body[end.end() :], schemas, is_final):
                    break
            else:
                end = self._last_resort(body, start, is_final)
            value = body[start : end.start()].removeprefix("\n")
            arguments[key], position = BareText(re.sub(r"\n</parameter>\Z", "", value)), end.end()  # it may be doubled
        return arguments, body[position:]

    def _is_function_over(self, text: str, schemas: Schemas, is_final: bool) -> bool:
        """A line with `</function>` may be part of an open value. What follows it tells."""
        after = text.removeprefix("</function>").lstrip()
        if after.startswith((self.marked(self.closing), self.marked(self.opening), *self.headers(list(schemas)))):
            return True
        return is_final and "</parameter>" not in after

    def _last_resort(self, body: str, start: int, is_final: bool) -> re.Match[str]:
        """Once nothing more can come, closing tags count within a line too."""
        if not is_final or not (end := re.compile(r"(?:</parameter>\s*)?(?=</function>)").search(body, start)):
            raise ValueError(body)
        return end

    def _after_header(self, rules: Rules, tool: Tool, form: Schema) -> str:
        """It allows the slips that are read as calls too. Forbidding one would make it part of a string."""
        closing = f"{GAP} ({self.literal(self.closing)})?"
        end = rules.add(f'"</function>" {closing}')
        values = free_values_of(form)
        if values is not None:

            def any_named(own: str) -> str:
                after = f'("<parameter=" {own} | {end})'
                return f'{ANY_NAME} ">" ({self._value(rules, tool, values, after, own, closing)})'

            return f'"\\n" ("<parameter=" {rules.recursive(any_named)} | {end})'
        # Built from the last parameter back: what may follow a closed value, and what may follow "<parameter=".
        following = end
        named = None
        may_end = True
        for name, schema, times in reversed(arguments_of(form)):
            value = self._value(rules, tool, schema, following, named, closing if may_end else None)
            named = rules.any_of([f'{name} ">" ({value})', *([named] if named and times else [])])
            may_end &= times == "?"
            following = rules.any_of([f'"<parameter=" {named}', *([end] if may_end else [])])
        return f'"\\n" {following}'

    def _value(
        self, rules: Rules, tool: Tool, schema: object, following: str, named: str | None, closing: str | None
    ) -> str:
        """From the line break that a value begins with, to the end of the call."""
        string, other = value_rules(rules, tool, schema)
        options = [f'"\\n" {other} "\\n" "</parameter>\\n"? {following}'] if other else []
        if string:

            def until(ending: str, may_end_function: bool = False) -> str:
                text = f'("\\n" {string} {json.dumps(ending)}) & ~{_PAST_AN_END}'
                return rules.lexeme(text if may_end_function else f"{text} & ~{_ENDS_FUNCTION}")

            closed = until("\n</parameter>\n")
            left_open = until("\n<parameter=")
            last = until("\n</function>\n", True)
            options.append(f"{rules.add(closed, '[lazy]')} {following}")
            options += [f"{rules.add(left_open, '[lazy]')} {named}"] if named else []
            options += [f"{last} {closing}"] if closing else []
        return " | ".join(options)

    def _function_rule(self, rules: Rules, tool: Tool) -> str:
        return rules.any_of([self._after_header(rules, tool, each) for each in objects_of(tool.parameters)])

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        [header] = self.headers([tool.name])
        return f'({self.literal(self.opening)} "\\n")? {json.dumps(header)} {self._function_rule(rules, tool)}'

    def spelled_rules(self, rules: Rules, tools: list[Tool], call: str, is_parallel: bool) -> list[str]:
        headers = self.headers([tool.name for tool in tools])
        more = f"({call} {GAP})*" if is_parallel else ""
        return [
            f"{self.text_until(rules, header, ANY_TEXT)} {self._function_rule(rules, tool)} {GAP} {more}"
            for header, tool in zip(headers, tools, strict=True)
        ]
