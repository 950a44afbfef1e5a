"""A call's arguments as JSON, in deltas, while the model is still writing them.

The deltas of a call that turns out whole add up to the JSON of its arguments. Otherwise they stop within a string, and
the last says that the call is incomplete.
"""

import json

from colibri_client.chat.messages import Call, CallDelta, CallEnding, PartialCall, new_call_id


def arguments_json(call: Call) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def as_one_delta(call: Call) -> CallDelta:
    return CallDelta(call.id, call.name, arguments_json(call), is_first=True, ending="complete")


class CallStream:
    def __init__(self) -> None:
        self._open: PartialCall | None = None  # as much of it as has been sent
        self._id = ""

    def feed(self, calls: list[Call], partial: PartialCall | None, is_interrupted: bool) -> list[CallDelta]:
        """`calls` are whole, and `partial` follows them. Text, or the end of the turn, interrupts an open call."""
        deltas = []
        if self._open and calls and self._continues(whole := PartialCall(calls[0].name, arguments_json(calls[0]))):
            deltas.append(self._delta(whole.arguments, "complete"))
            calls = calls[1:]
        elif self._open and (calls or is_interrupted):
            deltas.append(self._delta(self._open.arguments, "incomplete"))
        deltas += map(as_one_delta, calls)
        if partial and not self._open:
            self._open, self._id = partial, new_call_id()
            deltas.append(CallDelta(self._id, partial.name, partial.arguments, is_first=True))
        elif partial and partial != self._open and self._continues(partial):
            deltas.append(self._delta(partial.arguments, None))
        return deltas

    def _continues(self, call: PartialCall) -> bool:
        assert self._open
        return call.name == self._open.name and call.arguments.startswith(self._open.arguments)

    def _delta(self, arguments: str, ending: CallEnding | None) -> CallDelta:
        assert self._open
        name, sent = self._open
        self._open = None if ending else PartialCall(name, arguments)
        return CallDelta(self._id, name, arguments[len(sent) :], is_first=False, ending=ending)
