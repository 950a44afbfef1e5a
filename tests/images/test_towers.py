"""Where a tower comes from, what it costs, and how it is guarded."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from colibri_client.chat.messages import message_of
from colibri_client.chat.template import Rendering
from colibri_client.images.files import Image
from colibrid.common.errors import ColibriError
from colibrid.formats.folders import read_manifest
from colibrid.formats.safetensors import read_shard
from colibrid.formats.towers.finding import find_tower
from colibrid.formats.towers.manifest import PULLED_MMPROJ, PULLED_TOWER, NoTowerError
from tests.images.helpers import asking, prompt_logits
from tests.kernels.helpers import same_bits
from tests.kv.helpers import answer, opened
from tests.support import tiny, towers
from tests.support.api import user


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "my phöto.png").write_bytes(towers.png())
    return tmp_path / "my phöto.png"


def look(sandbox, model, photo, **options):
    return sandbox.client("run", model, "What?", "--image", photo, "--max-tokens=2", **options)


def embeddings(model):
    with opened(model) as runner:
        runner.vision.max_tokens = 70
        [image] = runner.encode_chat(asking(towers.png())).images
        return runner.vision.embed([image], runner.engine.decoder.embedding.columns, None, None)[0]


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_an_mmproj_beside_a_gguf_sees_as_the_checkpoint_does(sandbox, tmp_path, name):
    path = towers.write_text_gguf(tmp_path / "g/m-F32.gguf", name)
    towers.write_mmproj(tmp_path / "g/mmproj-F32.gguf", name)
    folder = towers.write_model(tmp_path / "checkpoint", name, tower_sizes={"patch_size": 4})
    found = []
    for model in (path, folder):
        with opened(model) as runner:
            runner.vision.max_tokens = 70
            found.append(prompt_logits(runner, towers.messages()))
    assert np.abs(found[0] - found[1]).max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("encoding", [Type.F16, Type.BF16, Type.Q8_0])
def test_an_mmproj_of_fewer_bits_is_close(sandbox, tmp_path, encoding):
    sizes = {"hidden_size": 96, "intermediate_size": 64}
    found = []
    for each in (Type.F32, encoding):
        towers.write_mmproj(tmp_path / each.name / "mmproj.gguf", encoding=each, tower_sizes=sizes)
        found.append(embeddings(towers.write_text_gguf(tmp_path / each.name / "m.gguf")))
    assert 0 < np.abs(found[0] - found[1]).max() < 0.05 * np.abs(found[0]).max()


def test_an_mmproj_is_used_only_if_it_is_surely_the_models(sandbox, tmp_path):
    path = towers.write_text_gguf(tmp_path / "g/Ours-7B-Q8_0.gguf", metadata={"general.name": "Ours"})
    with opened(path) as runner:

        def problem():
            with pytest.raises(ColibriError) as raised:
                runner.encode_chat(asking(towers.png()))
            return str(raised.value)

        assert "Put the model's mmproj-*.gguf in" in problem()
        tower = towers.write_mmproj(tmp_path / "g/mmproj-F16.gguf", "gemma4")
        assert "is a tower of the kind 'gemma4v'" in problem()
        towers.write_mmproj(tower, width=64)
        assert "is for a model of width 64" in problem()
        shutil.copy(path, path.with_name("Theirs-7B-Q8_0.gguf"))
        towers.write_mmproj(tower)
        assert "may be another model's" in problem()
        named = tower.rename(tower.with_name("mmproj-Ours-7B-F16.gguf"))
        assert runner.encode_chat(asking(towers.png())).images
        named.unlink()
        towers.write_mmproj(tower, metadata={"general.name": "ours"})
        assert runner.encode_chat(asking(towers.png())).images


def test_an_mmproj_in_the_folder_above_counts_only_in_a_repositorys_layout(tmp_path):
    path = towers.write_text_gguf(tmp_path / "models/gguf/Ours-Q8_0.gguf")
    tower = towers.write_mmproj(tmp_path / "models/mmproj-F16.gguf")
    with pytest.raises(NoTowerError, match="Put the model's mmproj"):
        find_tower(read_manifest(path))
    path = path.parent.rename(tmp_path / "models/Q8_0") / path.name
    assert find_tower(read_manifest(path)).path == tower
    (tmp_path / "models/F16").mkdir()
    shutil.copy(path, tmp_path / "models/F16/Theirs-F16.gguf")
    with pytest.raises(NoTowerError, match="may be another model's"):
        find_tower(read_manifest(path))


@pytest.mark.slow
def test_a_budget_that_is_too_small_for_it_names_one_that_is_enough(sandbox, tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 4096, "num_heads": 4, "patch_size": 16}
    folder = towers.write_model(tmp_path / "m", tower_sizes=sizes)
    (tmp_path / "a.png").write_bytes(towers.png(1024, 1024))
    sandbox.serve("24M")
    enough = re.search(r"--ram (\w+)", look(sandbox, folder, tmp_path / "a.png", code=1).stderr)[1]
    with opened(folder) as runner:
        result = message_of("tool", [Image(towers.png())])
        assert "was left out" in runner.tokenizer.decode(runner.template.encode_messages([result], Rendering()))
    sandbox.colibrid("stop")
    sandbox.serve(enough)
    look(sandbox, folder, tmp_path / "a.png")


def test_it_takes_memory_from_the_first_image_until_the_model_is_unloaded(sandbox, seeing):
    with opened(seeing) as runner:
        answer(runner, runner.encode_chat(asking()))
        prompt = runner.encode_chat(asking(towers.png()))
        assert len(sandbox.status()["drives"]) == 1
        answer(runner, prompt)
        assert sandbox.status()["drives"][1]["path"] == str(seeing / "model-00002-of-00002.safetensors")
    sandbox.unload("seeing")
    assert (sandbox.status()["drives"], sandbox.model_status("seeing")["ram_bytes"]) == ([], 0)


def test_pull_keeps_it_as_it_is_and_fetches_it_for_an_older_pull(sandbox, hub, tmp_path, photo):
    source = towers.write_model(tmp_path / "hub/acme/m", dtype=ml_dtypes.bfloat16)
    sandbox.colibrid("pull", "acme/m")
    tower = sandbox.home / "models/m" / PULLED_TOWER
    whole = tower.read_bytes()
    assert same_bits(embeddings("m"), embeddings(source))
    tower.unlink()
    assert "Run its `colibrid pull acme/m` again" in look(sandbox, "m", photo, code=1).stderr
    tower.with_name(f"{PULLED_TOWER}.partial").write_bytes(whole[: len(whole) * 3 // 4])
    hub.clear()
    hub.ranged.clear()
    assert "Pulled m" in sandbox.colibrid("pull", "acme/m").stderr
    assert (tower.read_bytes(), list(hub)) == (whole, [])
    assert len(hub.ranged) < len(read_shard(tower).tensors) / 2
    look(sandbox, "m", photo)
    sandbox.colibrid("rm", "m")
    assert not list((sandbox.home / "models").iterdir())
    assert not [path for path in sandbox.home.glob("state/checksums/*.json") if PULLED_TOWER in path.read_text()]


@pytest.mark.slow
def test_pull_fetches_the_best_mmproj_of_a_gguf_repository(sandbox, hub, tmp_path, photo):
    repository = tmp_path / "hub/acme/M-GGUF"
    towers.write_text_gguf(repository / "M-Q8_0.gguf", "gemma4", encoding=Type.Q8_0)
    assert "has no mmproj file" in sandbox.colibrid("pull", "acme/M-GGUF:Q8_0", "--name=m").stderr
    for kind in (Type.F32, Type.Q8_0, Type.F16):
        best = towers.write_mmproj(repository / f"mmproj-{kind.name}.gguf", "gemma4", encoding=kind)
    sandbox.colibrid("pull", "acme/M-GGUF:Q8_0", "--name=m")
    assert (sandbox.home / "models/m" / PULLED_MMPROJ).read_bytes() == best.read_bytes()
    look(sandbox, "m", photo)
    (sandbox.home / "models/m" / PULLED_MMPROJ).write_bytes(best.read_bytes()[:-999])
    assert "is cut short" in sandbox.colibrid("verify", "m", code=1).stderr
    sandbox.colibrid("rm", "m")
    assert not list((sandbox.home / "models").iterdir())


@pytest.mark.slow
def test_damage_to_it_is_found_and_a_change_on_purpose_gives_new_state(sandbox, tmp_path, photo):
    folder = towers.write_model(tmp_path / "m")
    sandbox.colibrid("pull", folder, "--name=pulled")
    flags = ("What?", "--image", photo, "--max-tokens=2")
    sandbox.answer(folder, *flags)
    shard = folder / "model-00002-of-00002.safetensors"
    for model, path in (("m", shard), ("pulled", sandbox.home / "models/pulled" / PULLED_TOWER)):
        sandbox.unload(model)
        tiny.flip_byte(path, next(x for x in read_shard(path).tensors.values() if x.shape == (49, 60)).offset + 1)
        refusal = sandbox.client("run", model, *flags, "--no-prompt-cache", code=1).stderr
        assert "can't use the vision tower" in refusal
        verified = sandbox.colibrid("verify", model, code=1)
        assert path.name in verified.stdout
    assert "Delete that file" in verified.stderr
    content = [{"type": "image_url", "image_url": {"url": towers.data_url(towers.png(seed=1))}}]
    line = {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": user(content)}, "method": "POST"}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    assert "can't use the vision tower" in sandbox.client("batch", "pulled", tmp_path / "in.jsonl", code=1).stdout
    sandbox.colibrid("verify", "m", "--accept")
    assert sandbox.answer("m", *flags)["cached_tokens"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"deepstack_visual_indexes": [1]}, "sets deepstack_visual_indexes to [1]"),
        ({"depth": 3}, "model.layers.2.input_layernorm.weight"),
        ({"depth": 1}, "has more than the 1 layers"),
        ({"num_heads": 2}, "multiple of 4"),
        ({"patch_size": [4, 4]}, "is not supported"),
    ],
)
def test_a_tower_that_we_would_run_wrongly_is_refused_and_text_still_works(sandbox, tmp_path, photo, change, cause):
    folder = towers.write_model(tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    assert cause in look(sandbox, folder, photo, code=1).stderr
    sandbox.client("run", folder, "Hi", "--max-tokens=1")
