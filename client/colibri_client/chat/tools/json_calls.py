"""Families that write a call's arguments as JSON."""

import itertools
import json
import re

import xxhash

from colibri_client.chat.messages import Tool
from colibri_client.chat.tools.literals import first_literal
from colibri_client.chat.tools.syntax import ParsedCalls, Rules, Schemas, ToolSyntax, Turn, call_from
from colibri_client.grammar.schemas import json_value

_MISTRAL_ID = "/[a-zA-Z0-9]{9}/"


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _object_rule(tool: Tool, other_members: str = "") -> str:
    start = f'{{"name": {_dumps(tool.name)}, "arguments": '
    return f'{json.dumps(start)} {json_value(tool.parameters, tool.is_strict)} {other_members} "}}"'


def _with_instructions(turns: list[Turn], text: str) -> list[Turn]:
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": text}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]


class Hermes(ToolSyntax):
    """Qwen3, and many fine-tunes."""

    opening, closing = "<tool_call>", "</tool_call>"

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        return f'{self.literal(self.opening)} "\\n" {_object_rule(tool)} "\\n" {self.literal(self.closing)}'


class _JsonList(ToolSyntax):
    """One marker, and then a list of calls. They are taken one at a time."""

    other_endings = ("}", "]")

    def parse(self, text: str, schemas: Schemas, is_final: bool) -> ParsedCalls:
        body = re.sub(rf"\A(?:{re.escape(self.marked(self.opening))}|[\s\[,}}])*", "", text)
        if body.startswith("]"):
            return ParsedCalls([], body[1:])
        value, rest = first_literal(body)
        return ParsedCalls([call_from(value)], rest, is_last=False)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        return _object_rule(tool)

    def _list_rule(self, call: str, is_parallel: bool) -> str:
        more = f'(", " {call})*' if is_parallel else ""
        return f'"[" {call} {more} "]"'

    def calls_rule(self, call: str, is_parallel: bool) -> str:
        return f"{self.literal(self.opening)} {self._list_rule(call, is_parallel)}"

    def spelled_rules(self, rules: Rules, tools: list[Tool], call: str, is_parallel: bool) -> list[str]:
        calls = self._list_rule(call, is_parallel)
        return [f"{self.text_until(rules, opening)} {calls}" for opening in self.spelled_openings]


class Granite(_JsonList):
    opening = "<|tool_call|>"
    spelled_openings = ("<tool_call>",)
    needs_grammar = True

    def adapt(self, turns: list[Turn], declarations: list[Turn]) -> list[Turn]:
        """Its template shows no calls, and says how to make them only when there is no system message."""
        for turn in turns:
            if calls := turn.pop("tool_calls", None):
                turn["content"] += self.opening + _dumps([call["function"] for call in calls])
            turn["role"] = "tool_response" if turn["role"] == "tool" else turn["role"]
        if declarations and turns[0]["role"] == "system":
            return _with_instructions(turns, f"To use the tools, respond with {self.opening} and a JSON list of calls.")
        return turns


class Mistral(_JsonList):
    opening = "[TOOL_CALLS]"

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        return _object_rule(tool, rf'(", \"id\": \"" {_MISTRAL_ID} "\"")?')

    def calls_rule(self, call: str, is_parallel: bool) -> str:
        return f'{self.literal(self.opening)} " "? {self._list_rule(call, is_parallel)}'

    def adapt(self, turns: list[Turn], declarations: list[Turn]) -> list[Turn]:
        """Its template refuses an id that isn't nine characters long."""
        for turn in turns:
            for holder, key in [(turn, "tool_call_id"), *((call, "id") for call in turn.get("tool_calls", []))]:
                if key in holder and not re.fullmatch("[A-Za-z0-9]{9}", holder[key]):
                    holder[key] = xxhash.xxh64_hexdigest(holder[key].encode())[:9]
        return turns


class MistralArgs(Mistral):
    """Mistral's newer syntax: for each call a marker, the name, perhaps an id, and the arguments."""

    inner = ("[CALL_ID]", "[ARGS]")

    def parse(self, text: str, schemas: Schemas, is_final: bool) -> ParsedCalls:
        if self.trimmed(text).startswith(("[", "{", ",", "]")):  # the older syntax
            return super().parse(text, schemas, is_final)
        head, brace, rest = text.partition("{")
        name = self.without_markers(self.trimmed(head).partition(self.marked("[CALL_ID]"))[0]).strip()
        if not brace and is_final and name in schemas:
            brace = "{}"
        arguments, rest = first_literal(brace + rest)
        return ParsedCalls([call_from({"name": name, "arguments": arguments})], rest)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        # SentencePiece may put a space after a marker.
        opening, before_id, before_arguments = (f'{self.literal(each)} " "?' for each in (self.opening, *self.inner))
        identifier = f"({before_id} {_MISTRAL_ID})?" if "[CALL_ID]" in self._template else ""
        arguments = json_value(tool.parameters, tool.is_strict)
        return f"{opening} {json.dumps(tool.name)} {identifier} {before_arguments} {arguments}"

    def calls_rule(self, call: str, is_parallel: bool) -> str:
        return f"{call}+" if is_parallel else call


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


class DeepSeek(ToolSyntax):
    """V3.1 writes a name and its JSON. V3 and R1 put the JSON in a fence."""

    opening = _deepseek("tool call begin")
    closing = _deepseek("tool call end")
    inner = (_deepseek("tool sep"), _deepseek("tool calls begin"), _deepseek("tool calls end"))

    def parse(self, text: str, schemas: Schemas, is_final: bool) -> ParsedCalls:
        head, brace, rest = text.partition("{")
        words = self.without_markers(re.sub("```(json)?", " ", head), " ").split()
        if len(words) > 1 and words[0] == "function":
            del words[0]
        if not words:  # the name is within the JSON
            return super().parse(text, schemas, is_final)
        name = " ".join(words)
        arguments, after = first_literal(brace + rest) if brace else ({}, "")
        is_whole = brace or text.rstrip().endswith(self.marked(self.closing))
        if not is_whole or self.without_markers(after).strip(" \r\n`}"):
            raise ValueError(text)
        return ParsedCalls([call_from({"name": name, "arguments": arguments})])

    def _around_arguments(self, name: str) -> tuple[str, str]:
        if "```json" in self._template:
            return f"{self.opening}function{self.inner[0]}{name}\n```json\n", f"\n```{self.closing}"
        return f"{self.opening}{name}{self.inner[0]}", self.closing

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        before, after = map(self.literal, self._around_arguments(tool.name))
        return f"{before} {json_value(tool.parameters, tool.is_strict)} {after}"

    def calls_rule(self, call: str, is_parallel: bool) -> str:
        _, before, after = map(self.literal, self.inner)
        return f"{before} {super().calls_rule(call, is_parallel)} {after}"

    def adapt(self, turns: list[Turn], declarations: list[Turn]) -> list[Turn]:
        """Its official templates declare no tools, and take arguments that are already JSON."""
        for turn in turns:
            for call in turn.get("tool_calls", []):
                if "tojson" not in self._template:
                    call["function"]["arguments"] = _dumps(call["function"]["arguments"])
                if "['content'] is none" in self._template:
                    turn["content"] = turn["content"] or None
        if not declarations or re.search(r"\bin tools\b|\btools ?\|", self._template):
            return turns
        example = self.inner[1] + "ARGUMENTS".join(self._around_arguments("NAME")) + self.inner[2]
        listed = "\n".join(_dumps(each["function"]) for each in declarations)
        return _with_instructions(
            turns, f"You have these tools:\n{listed}\n\nCall them, with JSON arguments, as\n{example}"
        )


class Kimi(ToolSyntax):
    """A call begins with its id, such as `functions.grep:0`, which is all that names the tool."""

    opening, closing = "<|tool_call_begin|>", "<|tool_call_end|>"
    inner = ("<|tool_call_argument_begin|>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")

    def parse(self, text: str, schemas: Schemas, is_final: bool) -> ParsedCalls:
        head, brace, rest = text.partition("{")
        name = re.sub(r"\Afunctions\.|:\d+\Z", "", self.without_markers(head).strip())
        arguments, after = first_literal(brace + rest) if brace else ({}, "")
        if (not brace and name not in schemas) or self.without_markers(after).strip(" \r\n}"):
            raise ValueError(text)
        return ParsedCalls([call_from({"name": name, "arguments": arguments})])

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        identifier = f"{self.literal(f'{self.opening}functions.{tool.name}:')} /[0-9]{{1,6}}/"
        arguments = json_value(tool.parameters, tool.is_strict)
        return f"{identifier} {self.literal(self.inner[0])} {arguments} {self.literal(self.closing)}"

    def calls_rule(self, call: str, is_parallel: bool) -> str:
        _, before, after = map(self.literal, self.inner)
        return f"{before} {super().calls_rule(call, is_parallel)} {after}"

    def adapt(self, turns: list[Turn], declarations: list[Turn]) -> list[Turn]:
        """Its template shows a call's id in place of the tool's name, so the ids must be of the model's own kind."""
        numbers = itertools.count()
        renamed = {}
        for turn in turns:
            for call in turn.get("tool_calls", []):
                given, call["id"] = call["id"], f"functions.{call['function']['name']}:{next(numbers)}"
                renamed[given] = call["id"]
            if turn.get("tool_call_id") in renamed:
                turn["tool_call_id"] = renamed[turn["tool_call_id"]]
        return turns
