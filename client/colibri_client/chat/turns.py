"""Messages as a chat template takes them, and the rearrangements that a strict template needs."""

from msgspec.structs import replace

from colibri_client.chat.messages import Message, Tool
from colibri_client.chat.tools.syntax import Turn

_FROM_THE_USER = ("user", "tool")


def as_declaration(tool: Tool) -> Turn:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def as_turns(messages: list[Message]) -> list[Turn]:
    turns, called = [], {}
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


def fold_system_messages(messages: list[Message], keep_first: bool) -> list[Message]:
    """Each goes into the user's message or tool result beside it. At the top it would spoil the cached prefix."""
    folded: list[Message] = []
    waiting = ""  # for the next message
    for index, message in enumerate(messages):
        if message.role == "system" and not (keep_first and index == 0):
            if folded and folded[-1].role in _FROM_THE_USER:
                folded[-1] = replace(folded[-1], content=_joined(folded[-1].content, message.content))
            else:
                waiting = _joined(waiting, message.content)
            continue
        if message.role in _FROM_THE_USER:
            folded.append(replace(message, content=_joined(waiting, message.content)))
        else:
            folded += [Message("user", waiting), message] if waiting else [message]
        waiting = ""
    return [*folded, Message("user", waiting)] if waiting else folded


def join_turns(messages: list[Message]) -> list[Message]:
    """For a template that wants the user and the assistant to alternate."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else Message("", "")
        is_user_again = message.role == "user" and last.role in _FROM_THE_USER
        is_assistant_again = message.role == last.role == "assistant"
        if is_user_again or is_assistant_again:
            joined[-1] = replace(
                last,
                content=_joined(last.content, message.content),
                reasoning=_joined(last.reasoning, message.reasoning),
                calls=last.calls + message.calls,
            )
        else:
            joined.append(message)
    return joined
