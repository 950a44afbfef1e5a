"""The kinds of item in a response's output, and the events that build each up."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from colibri_client.api.generation_request import Json
from colibri_client.api.responses.input_items import encoded_reasoning
from colibri_client.api.responses.tools import CUSTOM_ARGUMENT, DeclaredTool


class OutputItem(ABC):
    id_prefix: ClassVar[str]
    event: ClassVar[str]  # what its `delta` and `done` events are named after
    key: ClassVar[str]  # of its text, in the `done` event

    def __init__(self, index: int) -> None:
        self.text = ""
        self.status = "in_progress"
        self._id = f"{self.id_prefix}_{secrets.token_hex(12)}"
        self._index = index

    @abstractmethod
    def _fields(self) -> Json: ...

    def json(self) -> Json:
        return {"id": self._id, "status": self.status, **self._fields()}

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "output_index": self._index, "item_id": self._id, **fields}

    def begin(self) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.json()}

    def add(self, text: str) -> Iterator[Json]:
        self.text += text
        if text:
            yield self._event(f"{self.event}.delta", delta=text)

    def _end_text(self) -> Iterator[Json]:
        yield self._event(f"{self.event}.done", **{self.key: self.text})

    def end(self, status: str) -> Iterator[Json]:
        self.status = status
        yield from self._end_text()
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.json()}


class _TextItem(OutputItem):
    """Its text is the one part of its content."""

    key = "text"
    _has_part = False

    def _part(self) -> Json:
        return {"type": self.event, "text": self.text}

    def _content(self) -> list[Json]:
        return [self._part()] if self._has_part else []

    def _event(self, name: str, **fields: object) -> Json:
        return super()._event(name, content_index=0, **fields)

    def begin(self) -> Iterator[Json]:
        yield from super().begin()
        self._has_part = True
        yield self._event("content_part.added", part=self._part())

    def _end_text(self) -> Iterator[Json]:
        yield from super()._end_text()
        yield self._event("content_part.done", part=self._part())


class MessageItem(_TextItem):
    id_prefix = "msg"
    event = "output_text"

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": []}

    def _fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}

    def _event(self, name: str, **fields: object) -> Json:
        return super()._event(name, **fields) | ({"logprobs": []} if name.startswith(self.event) else {})


class ReasoningItem(_TextItem):
    id_prefix = "rs"
    event = "reasoning_text"

    def __init__(self, index: int, is_encoded: bool) -> None:
        super().__init__(index)
        self._is_encoded = is_encoded

    def _fields(self) -> Json:
        encoded = {"encrypted_content": encoded_reasoning(self.text)} if self._is_encoded and self.text else {}
        return {"type": "reasoning", "summary": [], "content": self._content(), **encoded}


class FunctionCallItem(OutputItem):
    id_prefix = "fc"
    event = "function_call_arguments"
    key = "arguments"
    kind: ClassVar[str] = "function_call"

    def __init__(self, index: int, call_id: str, tool: DeclaredTool) -> None:
        super().__init__(index)
        self._call = {"type": self.kind, "call_id": call_id, "name": tool.name}
        if tool.namespace:
            self._call["namespace"] = tool.namespace

    def _fields(self) -> Json:
        return {**self._call, self.key: self.text}


class CustomCallItem(FunctionCallItem):
    """It is given the JSON of a function's arguments, and shows only the text within."""

    id_prefix = "ctc"
    event = "custom_tool_call_input"
    key = "input"
    kind = "custom_tool_call"
    _arguments = ""

    def add(self, text: str) -> Iterator[Json]:
        self._arguments += text
        try:
            arguments = json.loads(self._arguments + '"}')  # deltas end within a string
        except ValueError:  # it is whole, or nested
            return
        if isinstance(so_far := arguments.get(CUSTOM_ARGUMENT), str):
            yield from super().add(so_far[len(self.text) :])

    def end(self, status: str) -> Iterator[Json]:
        arguments = json.loads(self._arguments)
        # A model may think of another name for the one argument.
        value = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get(CUSTOM_ARGUMENT, arguments)
        whole = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        yield from super().add(whole[len(self.text) :])
        yield from super().end(status)
