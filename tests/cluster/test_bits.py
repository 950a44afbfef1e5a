"""The same logits on one, two and three Ray nodes."""

import huggingface_hub
import numpy as np
import pytest

import colibri_client
from colibrid.formats.folders import read_manifest
from colibrid.formats.stages import stage_starts
from tests.kernels.helpers import same_bits
from tests.kv.test_same_bits import MODELS
from tests.real.conftest import GRANITE
from tests.support import tiny
from tests.support.local_cluster import at_home


@pytest.mark.timeout(900)
def test_every_family_and_the_real_granite(node, tmp_path):
    head, *others = nodes = [node(name) for name in ("attic", "study", "shed")]
    line = head.start()
    granite = huggingface_hub.snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])
    head.colibrid("pull", granite, "--name=granite")
    deep = {name: {"num_hidden_layers": 3} | config for name, config in MODELS.items()}
    models = [head.home / "models/granite", *(tiny.write_model(tmp_path / name, **deep[name]) for name in deep)]
    expected = []
    for model in models:
        with at_home(head.home), colibri_client.load(model) as alone:
            expected.append(alone.logits(tiny.TOKENS))
    for count in (1, 2, 3):
        if count > 1:
            others[count - 2].join(line)
        for each in nodes:
            each.forget_splits()
        stages = head.python("tests.support.cluster_client", tmp_path / "logits.npz", *models).split()
        assert stages == [str(min(count, len(stage_starts(read_manifest(model))))) for model in models]
        with np.load(tmp_path / "logits.npz") as found:
            wrong = [x.name for x, *both in zip(models, found.values(), expected, strict=True) if not same_bits(*both)]
        assert wrong == []
    for each in nodes:
        each.colibrid("rm", "granite")
