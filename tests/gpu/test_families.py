"""Every tiny family through a real daemon, wherever its weights lie, against the CPU's bits."""

import json
import sys
from contextlib import closing

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from colibri_client.engine.runner import Runner
from colibri_client.engine.tower import TowerEngine
from colibri_client.runtime.batch import Chunk
from colibrid.ipc import protocol
from tests.client.test_containers import g64
from tests.client.test_drafts import answer
from tests.gguf_models.test_families import MODELS
from tests.images.helpers import prompt_logits
from tests.kernels.helpers import same_bits
from tests.stages.helpers import on_cluster
from tests.support import local_cluster, tiny, towers
from tests.support.containers import write_container
from tests.support.gguf_files import write_gguf
from tests.support.sandbox import Sandbox, wait_until

# A prompt that streams, one that the CPU shares, and then decoding, past a split and every indexer's limit.
CHUNKS = (130, 110, 15, 1, 1, 3, 17, 1, 2)
PLACEMENTS = {"whole": {}, "split": {"groups": 1}, "moving": {"is_moving": True}}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("home"))
    sandbox.log.parent.mkdir()
    sandbox.set_rules({})
    with pytest.MonkeyPatch.context() as patch, sandbox.log.open("ab") as log:
        patch.setenv("COLIBRI_HOME", str(sandbox.home))
        arguments = ["-m", "tests.gpu.restless", sandbox.rules, "serve", "--ram=256M", "--vram=64M"]
        sandbox.spawn([sys.executable, *arguments], stderr=log)
        wait_until(lambda: "listening" in sandbox.log.read_text())
        yield sandbox
        sandbox.close()


def load(daemon, model, placement):
    """With no placement, it runs on the CPU."""
    draft = daemon.rules.with_suffix(".draft")
    draft.write_text(json.dumps(PLACEMENTS.get(placement, {})))
    draft.replace(daemon.rules)
    runner = Runner(model, None, None, None, None)
    if placement is None:
        runner.engine.gpus.close()
    elif placement == "whole":
        wait_until(lambda: runner.engine.experts.vram_versions().all())
    return runner


def unload(daemon, runner, placement):
    info = daemon.ask(protocol.Find(runner.name))
    assert bool(runner.engine.gpus) == bool(placement)
    assert (info.cpu_layers > 0) == (placement == "split")
    assert info.gpu_layers
    assert not placement or not [shape for shape in runner.engine._batches if shape.tokens > 1]
    runner.close()
    daemon.unload(runner.name)


def logits_and_state(runner):
    engine = runner.engine
    with engine.new_sequence() as sequence:
        logits = []
        for size in CHUNKS:
            tokens = tiny.TOKENS[len(sequence.tokens) :][:size]
            logits.append(engine.forward([Chunk(sequence, tokens, min(3, size))]))
        full_blocks = sequence.table[: len(sequence.tokens) // 32].tolist()
        return np.concatenate(logits), np.concatenate([engine._kv.blocks.at(each) for each in full_blocks])


def everywhere(daemon, model, action):
    results = {}
    for placement in (None, *PLACEMENTS):
        with closing(load(daemon, model, placement)) as runner:
            results[placement] = action(runner)
            unload(daemon, runner, placement)
    return results


def has_the_cpus_bits(daemon, model):
    results = everywhere(daemon, model, logits_and_state)
    expected_logits, expected_state = results.pop(None)
    assert np.isfinite(expected_logits).all()
    for placement, (logits, state) in results.items():
        assert same_bits(logits, expected_logits), placement
        assert same_bits(state, expected_state), placement


@pytest.mark.parametrize("name", tiny.REFERENCES)
def test_a_checkpoint(daemon, tmp_path, name):
    has_the_cpus_bits(daemon, tiny.write_model(tmp_path / name, **tiny.REFERENCES[name]))


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("f32", "int4-experts"),
        ("glm-odd", "int4"),
        ("gemma4", "int8"),
        ("flash-next", "int4"),
        ("deepseek-v4", "int4"),
        ("glm5-next", "int8"),
        ("inkling-text", "int4"),
    ],
)
def test_a_converted_model(daemon, tmp_path, name, quant):
    folder = tiny.write_model(tmp_path / name, **tiny.REFERENCES[name])
    daemon.colibrid("pull", folder, f"--quant={quant}", f"--name=pulled-{name}")
    has_the_cpus_bits(daemon, f"pulled-{name}")


@pytest.mark.parametrize(("name", "kind"), [("deepseek", Type.Q8_0), ("llama", Type.Q4_1)])
def test_a_gguf(daemon, tmp_path, name, kind):
    folder = tiny.write_model(tmp_path / name, **MODELS[name])
    has_the_cpus_bits(daemon, write_gguf(folder, tmp_path / f"gguf-{name}.gguf", kind))


def test_a_container_whose_experts_are_not_all_encoded_alike(daemon, tmp_path):
    write_container(tmp_path / "container", lambda name: "int2-row-v1" if ".experts.3.up" in name else g64(name))
    has_the_cpus_bits(daemon, tmp_path / "container")


@pytest.mark.parametrize("family", ["glm", "glm4", "qwen35", "flash-next", "deepseek-v4", "glm5-next"])
def test_an_mtp_head_drafts_the_same_tokens(daemon, tmp_path, family):
    def drafts(runner):
        forward = runner.engine.forward_mtp
        seen = []

        def watched(*arguments):
            seen.append(forward(*arguments))
            return seen[-1]

        runner.engine.forward_mtp = watched
        report = answer(runner, tiny.TOKENS[:58], draft=3, max_tokens=9, prompt_cache=False)
        assert report.drafted_tokens
        return report.token_ids, b"".join(logits.tobytes() for logits, _ in seen)

    results = everywhere(daemon, tiny.write_model(tmp_path / f"mtp-{family}", **tiny.REFERENCES[family]), drafts)
    assert results == dict.fromkeys(results, results[None])


@pytest.mark.parametrize("name", ["f32", "flash-next-text", "deepseek-v4-rates", "inkling-text"])
def test_several_requests_share_a_pass(daemon, tmp_path, name):
    def together(runner):
        engine = runner.engine
        sequences = [engine.new_sequence() for _ in range(3)]
        logits = []
        for sizes in ((70, 3, 60), (1, 1, 1), (4, 1, 2), (1, 30, 1)):
            chunks = [Chunk(each, tiny.TOKENS[size:][:size], 1) for each, size in zip(sequences, sizes, strict=True)]
            logits.append(engine.forward(chunks))
        return np.concatenate(logits).tobytes()

    results = everywhere(daemon, tiny.write_model(tmp_path / f"together-{name}", **tiny.REFERENCES[name]), together)
    assert results == dict.fromkeys(results, results[None])


@pytest.mark.parametrize("name", ["glm", "flash-next"])
def test_the_stages_of_a_cluster(daemon, tmp_path, monkeypatch, name):
    folder = tiny.write_model(tmp_path / "m", **tiny.REFERENCES[name])
    with closing(load(daemon, folder, None)) as runner:
        expected = runner.logits(tiny.TOKENS)
    daemon.unload(runner.name)
    local_cluster.use(monkeypatch, [local_cluster.Machine(f"n{n}", daemon.home) for n in range(2)])
    with on_cluster(folder, chunk=130) as runner:
        assert same_bits(runner.logits(tiny.TOKENS), expected)
        stages = [member.actor.engine for member, _ in runner.engine._pipeline.stages]
        assert [bool(each.gpus) and not any(x.tokens > 1 for x in each._batches) for each in stages] == [True, True]
    daemon.unload(runner.name)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_images(daemon, tmp_path, monkeypatch, name):
    folder = towers.write_model(tmp_path / "m", name)
    embed = TowerEngine.embed
    used_gpus = []

    def logits(runner):
        def embed_as_the_model_runs(tower, *arguments):
            if not runner.engine.gpus:
                tower.gpus.close()
            embeddings = embed(tower, *arguments)
            used_gpus.append(bool(tower.gpus) and tower._experts.uses_vram)
            return embeddings

        monkeypatch.setattr(TowerEngine, "embed", embed_as_the_model_runs)
        runner.vision.max_tokens = 45
        return prompt_logits(runner, towers.messages(), [130, 3, 20])

    expected, *others = everywhere(daemon, folder, logits).values()
    assert [same_bits(each, expected) for each in others] == [True] * 3
    assert used_gpus == [False] * 3 + [True] * 9
