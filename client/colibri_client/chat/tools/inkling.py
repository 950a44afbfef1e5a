"""Inkling's calls: a message for each, with the tool's name in its header and again in its JSON."""

import json
from contextlib import suppress

from colibri_client.chat.inkling import CALL, END, START, TEXT, THINKING
from colibri_client.chat.messages import Tool
from colibri_client.chat.tools.literals import literal
from colibri_client.chat.tools.syntax import ANY_TEXT, MessageSyntax, ParsedCalls, Rules, Schemas, Turn, call_from
from colibri_client.grammar.schemas import json_value


class Inkling(MessageSyntax):
    opening = CALL
    inner = (START, THINKING, TEXT, END)

    def parse(self, text: str, schemas: Schemas, is_final: bool) -> ParsedCalls:
        """The name in the JSON counts. The header's serves where that has none."""
        name, _, body = text.partition("\n")
        with suppress(ValueError):
            return super().parse(body, schemas, is_final)
        members = literal(body)
        if not isinstance(members, dict):
            raise ValueError(text)
        return ParsedCalls([call_from({"name": name} | members)])

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        # As its template shows them: with no spaces, and in alphabetical order.
        schema = json.loads(json.dumps(tool.parameters, sort_keys=True))
        arguments = json_value(schema, tool.is_strict, is_compact=True)
        header = f"{self.literal(START)} {json.dumps(tool.name)}? {self.literal(CALL)}"
        before = json.dumps(f'{{"name":{json.dumps(tool.name, ensure_ascii=False)},"args":')
        return f'{header} {before} {arguments} "}}" {self.literal(END)}'

    def calls_rule(self, call: str, is_parallel: bool) -> str:
        return f"{call}+" if is_parallel else call

    def turn_rule(self, calls: str | None, answer: str | None) -> str:
        """Calls may follow an answer only if that is free text."""
        endings = [calls] if calls else []
        if answer:
            after = f"{calls}?" if calls and answer == ANY_TEXT else ""
            endings.append(f"{self.literal(START + TEXT)} {answer} {self.literal(END)} {after}")
        return f"({self.literal(START + THINKING)} {ANY_TEXT} {self.literal(END)})? ({' | '.join(endings)})"

    def continued_rule(self, calls: str | None) -> str:
        return f"{ANY_TEXT} {self.literal(END)} {f'{calls}?' if calls else ''}"

    def adapt(self, turns: list[Turn], declarations: list[Turn]) -> list[Turn]:
        """A header has room for one name, so its template refuses a speaker's beside a call."""
        for turn in turns:
            if "tool_calls" in turn:
                turn.pop("name", None)
        return turns
