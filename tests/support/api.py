"""A running `colibri-client serve`, and the official SDKs pointed at it."""

import json
import re
import socket
import sys
from urllib.parse import urlsplit

import anthropic
import httpx2
import openai
import tokenizers
from prometheus_client.parser import text_string_to_metric_families

from tests.support import tiny
from tests.support.sandbox import command, wait_until

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = (
    "{% if tools %}<|role|>tools<|text|>{{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{% for message in messages %}<|role|>{{ message.role }}<|text|>"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}<|role|>assistant<|text|>{% if enable_thinking %}<think>{% endif %}"
)


def tokenizer_with(tags):
    tokenizer = tokenizers.Tokenizer.from_str(tiny.tokenizer_json())
    tokenizer.add_special_tokens([tag for tag in tags if tag.startswith("[")])
    tokenizer.add_tokens([tag for tag in tags if not tag.startswith("[")])
    return tokenizer


def write_agent(folder, **changes):
    """A tiny model whose template has reasoning and tools."""
    tiny.write_model(folder, **{"vocab_size": 272, "max_position_embeddings": 2048} | changes)
    tokenizer_with(TAGS).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def user(text="Hi"):
    return [{"role": "user", "content": text}]


class Server:
    def __init__(self, sandbox, *arguments, is_scripted=False, key="", **options):
        sandbox.home.mkdir(parents=True, exist_ok=True)
        self.log, self._script = sandbox.home / "serve.log", sandbox.home / "script.json"
        scripted = [sys.executable, "-m", "tests.support.scripted", self._script]
        start = scripted if is_scripted else command("colibri-client")
        with self.log.open("w") as log:
            self.process = sandbox.spawn(
                [*start, "serve", "--port=0", f"--api-key={key}", *map(str, arguments)], stderr=log, **options
            )
        wait_until(lambda: "/v1" in self.log.read_text() or self.process.poll() is not None, 240)
        found = re.search(r"at (http://\S+)/v1", self.log.read_text())
        assert found, self.log.read_text()
        self.url = found[1]
        self.http = httpx2.Client(base_url=self.url, trust_env=False, timeout=120)
        shared = {"api_key": key or "none", "max_retries": 0, "http_client": self.http}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **shared)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **shared)

    def script(self, text, tags=TAGS):
        self._script.write_text(json.dumps(tokenizer_with(tags).encode(text).ids))

    def chat(self, messages=None, model="", **options):
        return self.openai.chat.completions.create(model=model, messages=messages or user(), **options)

    def prompt(self, **body):
        return self.http.post("/apply-template", json=body).raise_for_status().json()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (each for family in families for each in family.samples)
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def wait_for(self, active, waiting=0):
        names = ("colibri_requests_active", "colibri_requests_waiting")
        wait_until(lambda: tuple(map(self.metric, names)) == (active, waiting))

    def begin(self, route="/v1/completions", **body):
        """A request on a socket of its own, to be closed whenever the test likes."""
        address, data = urlsplit(self.url), json.dumps(body).encode()
        line = socket.create_connection((address.hostname, address.port))
        line.sendall(f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
        return line

    def close(self):
        self.http.close()
        self.process.terminate()
        self.process.wait(30)
        assert "Traceback" not in self.log.read_text(), self.log.read_text()
