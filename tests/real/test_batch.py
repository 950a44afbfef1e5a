"""A batch on Granite, with RAM for a quarter of its experts."""

import itertools

import pytest

from tests.batch.support import Batch, choices

pytestmark = pytest.mark.timeout(1200)
COUNTRIES = "France Japan Kenya Peru Norway Egypt Canada India Chile Poland Vietnam Ghana Spain Turkey Mexico Nepal"
QUESTIONS = (
    "What is the capital of {}?",
    "Which currency is used in {}?",
    "Name a dish from {}.",
    "Which language is spoken in {}?",
)


def request(country, question):
    asked = question.format(country)
    messages = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": asked}]
    body = {"messages": messages, "max_tokens": 8, "temperature": 0, "logprobs": True}
    return {"custom_id": asked, "url": "/v1/chat/completions", "body": body}


def test_64_prompts_get_the_same_answers_with_a_fifth_of_the_reads(pulled, tmp_path):
    batch = Batch(pulled, tmp_path, "granite")
    batch.write(itertools.starmap(request, itertools.product(COUNTRIES.split(), QUESTIONS)))

    def run_cold(name, *flags):
        """Return the answers, and all that a new daemon read for them."""
        batch.output = tmp_path / name
        pulled.colibrid("kv", "clear")
        pulled.colibrid("stop")
        pulled.serve("300M", "--no-preload")
        pulled.client("batch", "granite", batch.input, "--output", batch.output, *flags)
        [drive] = pulled.status()["drives"]
        return choices(batch.results), drive["bytes_read"]

    together, read_together = run_cold("together")
    alone, read_alone = run_cold("alone", "--parallel=1")
    experts = pulled.model_status("granite")["experts"]
    print(f"{read_together} bytes together, {read_alone} alone, with {experts['ram']} of {experts['total']} experts")
    assert 0.23 < experts["ram"] / experts["total"] <= 0.25
    assert (len(together), together) == (64, alone)
    assert "Paris" in together["What is the capital of France?"][0]["message"]["content"]
    assert read_alone >= 5 * read_together
