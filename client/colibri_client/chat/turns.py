"""Messages as a chat template takes them, and the rearrangements that a strict template needs."""

from msgspec.structs import replace

from colibri_client.chat.messages import Message, Tool
from colibri_client.chat.tools.syntax import Turn

# Some templates want the assistant to speak between a tool's result and the user, and refuse an empty turn.
_FILLER = Message("assistant", " ")


def as_declaration(tool: Tool) -> Turn:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def as_turns(messages: list[Message]) -> list[Turn]:
    turns = []
    called = {}
    for message in messages:
        turn: Turn = {"role": message.role, "content": message.content}
        if message.name:
            turn["name"] = message.name
        if message.reasoning:  # families differ in what their templates call it
            turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning)
        for call in message.calls:
            called[call.id] = call.name
            function = {"name": call.name, "arguments": call.arguments}
            turn.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        if message.call_id:
            turn |= {"tool_call_id": message.call_id, "name": called.get(message.call_id, message.name)}
        turns.append(turn)
    return turns


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def merged(first: Message, second: Message) -> Message:
    """Two messages of one speaker as one."""
    return replace(
        first,
        content=_joined(first.content, second.content),
        reasoning=_joined(first.reasoning, second.reasoning),
        calls=first.calls + second.calls,
    )


def fold_system_messages(messages: list[Message], keep_first: bool) -> list[Message]:
    """Each joins the user's message beside it, or becomes one. At the top it would spoil the cached prefix."""
    folded: list[Message] = []
    waiting = ""  # for the next message that isn't a tool's result
    for index, message in enumerate(messages):
        if message.role == "system" and not (keep_first and index == 0):
            if folded and folded[-1].role == "user":
                folded[-1] = replace(folded[-1], content=_joined(folded[-1].content, message.content))
            else:
                waiting = _joined(waiting, message.content)
        elif message.role == "tool" or not waiting:
            folded.append(message)
        elif message.role == "user":
            folded.append(replace(message, content=_joined(waiting, message.content)))
            waiting = ""
        else:
            folded += [Message("user", waiting), message]
            waiting = ""
    return [*folded, Message("user", waiting)] if waiting else folded


def alternating(messages: list[Message]) -> list[Message]:
    """For a template that wants the user and the assistant to take turns."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else Message("", "")
        if message.role == last.role and last.role in ("user", "assistant"):
            joined[-1] = merged(last, message)
        elif (last.role, message.role) == ("tool", "user"):
            joined += [_FILLER, message]
        else:
            joined.append(message)
    return joined
