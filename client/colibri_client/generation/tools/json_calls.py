"""Families that write a call's arguments as JSON."""

import json
import re

import xxhash

from colibri_client.generation.grammars import json_value
from colibri_client.generation.messages import Call, Schema, Tool
from colibri_client.generation.tools.syntax import JSON, MARK, Rules, Syntax, Taken, Turn, call_from


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _object_rule(tool: Tool, schema: Schema) -> str:
    start = f'{{"name": {_dumps(tool.name)}, "arguments": '
    return f'{json.dumps(start)} {json_value(schema, tool.is_strict)} "}}"'


def _with_instructions(turns: list[Turn], text: str) -> list[Turn]:
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": text}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]


class Hermes(Syntax):
    """Qwen3, and many fine-tunes."""

    opening, closing, around = "<tool_call>", "</tool_call>", ("", "\n", "")

    def call_rule(self, rules: Rules, tool: Tool, schema: Schema) -> str:
        return f'{self.literal(self.opening)} "\\n" {_object_rule(tool, schema)} "\\n" {self.literal(self.closing)}'


class _Listed(Syntax):
    """One marker, and then a list of calls."""

    def take(self, text: str) -> Taken | None:
        if end := re.match(r"[\s\[]*]", text):
            return Taken(None, text[end.end() :])
        if not (start := re.match(r"[\s\[,]*(?={)", text)) or "}" not in text[-64:]:
            return None
        body = text[start.end() :].replace(MARK, "")
        length = JSON.raw_decode(body)[1]
        return Taken(self.read(body[:length]), body[length:], is_last=False)

    def call_rule(self, rules: Rules, tool: Tool, schema: Schema) -> str:
        return _object_rule(tool, schema)


class Granite(_Listed):
    opening, spelled_openings, around = "<|tool_call|>", ("<tool_call>",), ("<|tool_call|>[", ", ", "]")
    is_unreliable = True

    def adapt(self, turns: list[Turn], declarations: list[Turn]) -> list[Turn]:
        """Its template shows no calls, and says how to make them only when there is no system message."""
        for turn in turns:
            if calls := turn.pop("tool_calls", None):
                turn["content"] += self.opening + _dumps([call["function"] for call in calls])
            turn["role"] = "tool_response" if turn["role"] == "tool" else turn["role"]
        if declarations and turns[0]["role"] == "system":
            return _with_instructions(turns, f"To use the tools, respond with {self.opening} and a JSON list of calls.")
        return turns


class Mistral(_Listed):
    opening, around = "[TOOL_CALLS]", ("[TOOL_CALLS][", ", ", "]")

    def adapt(self, turns: list[Turn], declarations: list[Turn]) -> list[Turn]:
        """Its template refuses an id that isn't nine characters long."""
        for turn in turns:
            for holder, key in [(turn, "tool_call_id"), *((call, "id") for call in turn.get("tool_calls", []))]:
                if key in holder:
                    holder[key] = xxhash.xxh64_hexdigest(holder[key].encode())[:9]
        return turns


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


class DeepSeek(Syntax):
    """V3.1 writes a name and its JSON. V3 and R1 put the JSON in a fence."""

    opening, closing = _deepseek("tool call begin"), _deepseek("tool call end")
    inner = (_deepseek("tool sep"), _deepseek("tool calls begin"), _deepseek("tool calls end"))
    around = (inner[1], "", inner[2])

    def read(self, body: str) -> Call:
        name, _, arguments = body.partition(self.marked(self.inner[0]))
        if fenced := re.fullmatch(r"(\S+)\s*```json(.*)```\s*", arguments, re.DOTALL):
            name, arguments = fenced.groups()
        return call_from({"name": name.strip(), "arguments": arguments})

    def _around_arguments(self, name: str) -> tuple[str, str]:
        if "```json" in self._template:
            return f"{self.opening}function{self.inner[0]}{name}\n```json\n", f"\n```{self.closing}"
        return f"{self.opening}{name}{self.inner[0]}", self.closing

    def call_rule(self, rules: Rules, tool: Tool, schema: Schema) -> str:
        before, after = map(self.literal, self._around_arguments(tool.name))
        return f"{before} {json_value(schema, tool.is_strict)} {after}"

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
        example = self.around[0] + "ARGUMENTS".join(self._around_arguments("NAME")) + self.around[2]
        listed = "\n".join(_dumps(each["function"]) for each in declarations)
        return _with_instructions(
            turns, f"You have these tools:\n{listed}\n\nCall them, with JSON arguments, as\n{example}"
        )
