"""A real dense model, SmolLM2 135M, which is a `llama`."""

from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import transformers

import colibri_client
from colibri_client.engine.runner import Runner
from tests.real.measures import compare
from tests.real.reference import reference_logits

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_it_matches_transformers_in_place_and_stays_near_when_pulled(sandbox):
    folder = Path(
        huggingface_hub.snapshot_download(
            SMOLLM, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]
        )
    )
    messages = [{"role": "user", "content": "Give this a title: " + topics["execmodel"][:1000]}]
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True
    )
    with closing(Runner(folder, None, None, None, None)) as runner:
        tokens = runner.template.encode(messages)
        logits = runner.logits(tokens)
    assert tokens == expected["input_ids"]
    reference = reference_logits(folder, tokens)
    agreement, divergence = compare(logits, reference)
    assert agreement >= 0.99
    assert divergence < 1e-4

    sandbox.colibrid("pull", folder, "--name=smol")
    with colibri_client.load("smol") as model:
        agreement, divergence = compare(model.logits(tokens), reference)
    assert agreement >= 0.9
    assert divergence < 0.02
    assert (
        "Paris"
        in sandbox.answer("smol", "What is the capital of France?", "--temperature=0", "--max-tokens=20")["text"]
    )
