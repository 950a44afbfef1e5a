"""A batch on a GPU."""

import json

from tests.batch.support import Batch, choices, request, text
from tests.gpu.helpers import restart
from tests.support import tiny


def test_a_batch_keeps_its_state_within_vram(sandbox, tmp_path):
    batch = Batch(sandbox, tmp_path, tiny.write_model(tmp_path / "m", num_key_value_heads=4, hidden_size=256))
    batch.write([request(n, text(256) + str(n), max_tokens=2, logprobs=1) for n in range(16)])
    expected = choices(batch.to_stdout())  # which also leaves the shared prefix on disk
    restart(sandbox, "64M", "24M")
    ran = batch.run("--json")
    assert "Warning" not in ran.stderr  # as when the CPU takes over
    assert 1 < json.loads(ran.stdout)["most_at_once"] < 16  # RAM, where they share their prefix, would hold all
    assert choices(batch.results) == expected
