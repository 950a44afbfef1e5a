"""gpt-oss's calls. Its reasoning and its answer are messages too, so a grammar here is for the whole turn."""

import json

from colibri_client.chat.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, NEXT_MESSAGE, START
from colibri_client.chat.messages import Tool
from colibri_client.chat.tools.literals import first_literal
from colibri_client.chat.tools.syntax import ANY_TEXT, ParsedCalls, Rules, Schemas, ToolSyntax, Turn, call_from
from colibri_client.grammar.schemas import json_value


def _one_call_each(turn: Turn, results: list[Turn]) -> list[Turn]:
    """An assistant's turn with calls, as a turn for each call that its result follows."""
    # Its template shows either text as reasoning, and refuses to take both.
    thinking = "\n\n".join(filter(None, (turn.get("thinking"), turn["content"])))
    turns = []
    for call in turn["tool_calls"]:
        turns.append({"role": "assistant", "content": "", "thinking": thinking, "tool_calls": [call]})
        turns += [each for each in results if each.get("tool_call_id") == call["id"]]
        results = [each for each in results if each.get("tool_call_id") != call["id"]]
        thinking = ""
    return turns + results


class Harmony(ToolSyntax):
    opening = CHANNEL
    inner = (START, CONSTRAIN, MESSAGE, END)

    def parse(self, text: str, schemas: Schemas, is_final: bool) -> ParsedCalls:
        """`text` is the tool's name, and on the next line the message's text."""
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

    def turn_rule(self, call: str | None, answer: str | None) -> str:
        """Free reasoning, and then one of the two. A call may follow a few words for the user."""

        def message(channel: str) -> str:
            return f"({self.literal(CHANNEL + channel + MESSAGE)} {ANY_TEXT} {self.literal(NEXT_MESSAGE)})?"

        endings = [f"{message('commentary')} {call}"] if call else []
        if answer:
            endings.append(f"{self.literal(CHANNEL + 'final')} {self._rest_of_header()} {answer}")
        return f"{message('analysis')} ({' | '.join(endings)})"

    def adapt(self, turns: list[Turn], declarations: list[Turn]) -> list[Turn]:
        """Its template shows only a turn's first call, and takes a result to be that of the call just before."""
        adapted: list[Turn] = []
        rest = list(turns)
        while rest:
            turn = rest.pop(0)
            if "tool_calls" in turn:
                count = next((index for index, each in enumerate(rest) if each["role"] != "tool"), len(rest))
                adapted += _one_call_each(turn, rest[:count])
                del rest[:count]
            else:
                adapted.append(turn)
        return adapted
