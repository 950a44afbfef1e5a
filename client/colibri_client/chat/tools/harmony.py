"""gpt-oss's calls. Each is a message whose header names the tool, and whose text is the arguments."""

import json

from colibri_client.chat.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, NEXT_MESSAGE, START
from colibri_client.chat.messages import Tool
from colibri_client.chat.tools.literals import first_literal
from colibri_client.chat.tools.syntax import ANY_TEXT, MessageSyntax, ParsedCalls, Rules, Schemas, Turn, call_from
from colibri_client.grammar.schemas import json_value


def _one_call_each(turn: Turn, later: list[Turn]) -> list[Turn]:
    """An assistant's turn with calls, as a turn for each call that its result follows. Those are taken from `later`."""
    # Its template shows either text as reasoning, and refuses to take both.
    thinking = "\n\n".join(filter(None, (turn.get("thinking"), turn["content"])))
    turns = []
    for call in turn["tool_calls"]:
        turns.append({"role": "assistant", "content": "", "thinking": thinking, "tool_calls": [call]})
        thinking = ""
        for index, each in enumerate(later):
            if each["role"] == "user":
                break
            if each.get("tool_call_id") == call["id"]:
                turns.append(later.pop(index))
                break
    return turns


def _make_showable(schema: object) -> None:
    """Its template writes a tool's parameters as TypeScript. It fails on some, and shows nested ones as `any`."""
    if not isinstance(schema, dict):
        return
    if not isinstance(schema.get("required", []), list):
        del schema["required"]
    properties = schema.get("properties")
    for each in properties.values() if isinstance(properties, dict) else ():
        if not isinstance(each, dict):
            continue
        items = each.get("items")
        if each.keys() & {"anyOf", "allOf", "$ref"} or (isinstance(items, dict) and items.keys() - {"type"}):
            shown = json.dumps({key: value for key, value in each.items() if key != "description"}, ensure_ascii=False)
            each["description"] = f"{each.get('description', '')} Schema: {shown}".lstrip()
        if each.keys() & {"enum", "oneOf"} and not isinstance(each.get("default", ""), str):
            each["default"] = json.dumps(each["default"])
        _make_showable(each)
        _make_showable(items)


class Harmony(MessageSyntax):
    opening = CHANNEL
    inner = (START, CONSTRAIN, MESSAGE, END)

    def parse(self, text: str, schemas: Schemas, is_final: bool) -> ParsedCalls:
        name, _, body = text.partition("\n")
        arguments, rest = first_literal(body.strip() or "{}")
        if rest.strip(" \r\n}"):
            raise ValueError(text)
        return ParsedCalls([call_from({"name": name, "arguments": arguments})])

    def _rest_of_header(self) -> str:
        return f'(" "? {self.literal(CONSTRAIN)}? "json")? {self.literal(MESSAGE)}'

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        recipient = json.dumps(f" to=functions.{tool.name}")
        channel = self.literal(f"{CHANNEL}commentary")
        header = f"({recipient} {channel} | {channel} {recipient}) {self._rest_of_header()}"
        return f"{header} {json_value(tool.parameters, tool.is_strict)}"

    def calls_rule(self, call: str, is_parallel: bool) -> str:
        return call  # the token that ends it ends the turn

    def turn_rule(self, calls: str | None, answer: str | None) -> str:
        """A call may follow a few words for the user."""

        def message(channel: str) -> str:
            return f"({self.literal(CHANNEL + channel + MESSAGE)} {ANY_TEXT} {self.literal(NEXT_MESSAGE)})?"

        endings = [f"{message('commentary')} {calls}"] if calls else []
        if answer:
            endings.append(f"{self.literal(CHANNEL + 'final')} {self._rest_of_header()} {answer}")
        return f"{message('analysis')} ({' | '.join(endings)})"

    def adapt(self, turns: list[Turn], declarations: list[Turn]) -> list[Turn]:
        """Its template shows only a turn's first call, and takes a result to be that of the call just before."""
        for declaration in declarations:
            _make_showable(declaration["function"]["parameters"])
        adapted: list[Turn] = []
        rest = list(turns)
        while rest:
            turn = rest.pop(0)
            adapted += _one_call_each(turn, rest) if "tool_calls" in turn else [turn]
        return adapted
