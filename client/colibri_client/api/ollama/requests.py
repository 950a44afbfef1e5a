"""Requests in ollama's protocol. They stream by default, and have their sampling options under `options`."""

from typing import ClassVar

from msgspec import field

from colibri_client.api.bodies import convert
from colibri_client.api.generation_request import Choice, GenerationRequest, Json, ResponseWriter, image_part
from colibri_client.api.ollama.keep_alive import keep_alive_seconds
from colibri_client.api.ollama.writers import ChatWriter, GenerateWriter
from colibri_client.api.openai.requests import ChatBody
from colibri_client.api.shared_fields import ConversationBody
from colibri_client.api.unsupported_fields import IdleValues
from colibri_client.chat.infill import Infill
from colibri_client.chat.messages import Message, message_of
from colibri_client.engine.runner import Runner
from colibrid.common.errors import ColibriError

# These size and place ollama's own engine. It cuts a prompt down to `num_ctx`, and we cut none.
_ENGINE_OPTIONS = {
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "f16_kv"),
    *("use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only", "penalize_newline", "truncate", "shift"),
}
_UNSUPPORTED: IdleValues = {"n": (1,), "logprobs": (False,)}


def _flattened(fields: Json, has_prompt: bool) -> Json:
    options = convert(fields.get("options", {}), Json, "options")
    # ollama takes 40.0 for a whole number.
    options = {name: int(x) if isinstance(x, float) and x.is_integer() else x for name, x in options.items()}
    flat = {"stream": True, **options, **fields, "options": None}
    if flat.get("num_predict") in (-2, 0):  # until the context is full, and ollama's way to leave it out
        flat["num_predict"] = -1 if flat["num_predict"] else None
    if not has_prompt:  # It only loads the model, and gets one object.
        flat["stream"] = False
    return {name: value for name, value in flat.items() if value is not None and name not in _ENGINE_OPTIONS}


def _give_ids(messages: list[Message]) -> None:
    """Most clients give no ids, and some templates need them to pair a result with its call."""
    unanswered = []
    for number, message in enumerate(messages):
        if message.calls:
            for index, call in enumerate(message.calls):
                call.id = call.id or f"call_{number}_{index}"
            unanswered = list(message.calls)
        if message.role == "tool":
            by_id = [call for call in unanswered if call.id == message.call_id]
            by_name = [call for call in unanswered if call.name == message.name]
            if candidates := by_id or by_name or unanswered:
                message.call_id = candidates[0].id
                unanswered.remove(candidates[0])


class OllamaChatBody(ChatBody, kw_only=True):
    unsupported: ClassVar[IdleValues] = _UNSUPPORTED

    keep_alive: str | float | None = None

    @classmethod
    def normalised(cls, fields: Json) -> Json:
        return {"messages": []} | _flattened(fields, has_prompt=bool(fields.get("messages")))

    def idle_seconds(self) -> float | None:
        return keep_alive_seconds(self.keep_alive)

    def to_requests(self) -> list[GenerationRequest]:
        if not self.messages:
            return []
        last = self.messages[-1]
        # A last message from the assistant is continued.
        self.continue_final_message = last.role == "assistant" and bool(last.content) and not last.tool_calls
        [request] = super().to_requests()
        _give_ids(request.messages)
        return [request]

    def writer(self, runner: Runner, choices: list[Choice]) -> ResponseWriter:
        return ChatWriter(runner.name, choices)


class GenerateBody(ConversationBody, kw_only=True):
    unsupported: ClassVar[IdleValues] = _UNSUPPORTED

    keep_alive: str | float | None = None
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    images: list[str] = field(default_factory=list)
    context: list[int] = field(default_factory=list)  # from an earlier answer

    @classmethod
    def normalised(cls, fields: Json) -> Json:
        return _flattened(fields, has_prompt=bool(fields.get("prompt") or fields.get("suffix") or fields.get("images")))

    def idle_seconds(self) -> float | None:
        return keep_alive_seconds(self.keep_alive)

    def to_requests(self) -> list[GenerationRequest]:
        if not (self.prompt or self.suffix or self.images):
            return []
        if not self.raw and not self.suffix:
            opening = [Message("system", self.system)] if self.system else []
            images = [image_part(each, is_result=False) for each in self.images]
            messages = [*opening, message_of("user", [*images, self.prompt])]
            return [GenerationRequest(self.options(), messages, None, self.rendering(), earlier_tokens=self.context)]
        if self.system or self.context or self.images:
            raise ColibriError("system, context and images need the chat template, which raw and suffix skip")
        prompt = Infill(self.prompt, self.suffix) if self.suffix else self.prompt
        return [GenerationRequest(self.options() | {"raw": True}, raw_prompt=prompt)]

    def writer(self, runner: Runner, choices: list[Choice]) -> ResponseWriter:
        return GenerateWriter(runner.name, choices, has_context=not self.raw and not self.suffix)
