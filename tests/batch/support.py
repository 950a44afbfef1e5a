import json
import random
import subprocess

from tests.support import forkserver
from tests.support.sandbox import command


def text(length, seed=0):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def request(name, prompt="Hi", url="/v1/completions", **body):
    """Its answer is as long as `max_tokens` says, and the same each time."""
    body = {"prompt": prompt, "max_tokens": 8, "seed": 1, "ignore_eos": True} | body
    return {"custom_id": str(name), "method": "POST", "url": url, "body": body}


def many(count, length=20, **body):
    return [request(number, text(length, number), **body) for number in range(count)]


def choices(results):
    """By custom_id. It asserts that each has one result, and that none failed."""
    assert [result["error"] for result in results] == [None] * len(results)
    found = {result["custom_id"]: result["response"]["body"]["choices"] for result in results}
    assert len(found) == len(results)
    return found


def parse(lines):
    return [json.loads(line) for line in lines.split("\n") if line]


class Batch:
    """An input, an output and a model."""

    def __init__(self, sandbox, folder, model):
        self.sandbox = sandbox
        self.model = model
        self.input = folder / "my requests.jsonl"
        self.output = folder / "my results.jsonl"
        self.log = folder / "stderr"

    def write(self, lines):
        encoded = (line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines)
        self.input.write_bytes(b"\n".join(encoded) + b"\n")

    def _arguments(self, flags):
        return ("batch", self.model, self.input, "--output", self.output, "--threads=1", *flags)

    def run(self, *flags, code=0):
        return self.sandbox.client(*self._arguments(flags), code=code)

    def summary(self, *flags):
        return json.loads(self.run("--json", *flags).stdout)

    def start(self, *flags):
        with self.log.open("wb") as log:
            arguments = command("colibri-client", *self._arguments(flags))
            return forkserver.Popen(arguments, subprocess.DEVNULL, subprocess.DEVNULL, log)

    def to_stdout(self, *flags):
        return parse(self.sandbox.client("batch", self.model, self.input, "--threads=1", *flags).stdout)

    def alone(self, *flags):
        return choices(self.to_stdout("--parallel=1", "--no-prompt-cache", *flags))

    @property
    def written(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    @property
    def results(self):
        return parse(self.output.read_text())
