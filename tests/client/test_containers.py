"""colibri's containers and FP8 checkpoints, served where they lie."""

import json
import re
import zlib

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import colibri_client
from colibrid.common.errors import ColibriError
from colibrid.formats.blocks import Blocks
from colibrid.formats.folders import read_manifest
from colibrid.storage.usage_file import engine_id, read_usage
from tests.client.test_logits import SMALLEST_RAM, logits_of
from tests.kernels.helpers import same_bits
from tests.support import tiny
from tests.support.containers import FP8, INTEGERS, write_container, write_fp8, write_twin

# Wide enough that sizes tell every group from the others.
WIDE = {"hidden_size": 832, "moe_intermediate_size": 832, "n_routed_experts": 3, "num_nextn_predict_layers": 0}
WIDE |= {"num_hidden_layers": 1, "first_k_dense_replace": 0, "indexer_types": ["full"]}
DOWN = "model.layers.1.mlp.experts.2.down_proj.weight"


def g64(name):
    """As the published containers are."""
    return "int8-row-v1" if ".layers." not in name or ".layers.4." in name or "indexer" in name else "int4-g64-v1"


def mixed(name):
    choices = ["int8-row-v1", "int4-row-v1", "int4-g16-v1", "int2-row-v1", "int3-g64-v1", FP8]
    return choices[zlib.crc32(name.encode()) % 6] if ".experts." in name else g64(name)


@pytest.mark.slow_variants
@pytest.mark.parametrize("encoding", [*INTEGERS, FP8])
def test_each_encoding_is_told_from_its_sizes_and_keeps_its_values(sandbox, tmp_path, encoding):
    values = write_container(tmp_path / "m", lambda name: encoding if ".experts." in name else "int8-row-v1", **WIDE)
    sandbox.colibrid("add", tmp_path / "m")
    with colibri_client.connect() as daemon:
        for name, matrix in daemon.read_expert("m", 0, 2).items():
            assert matrix.encoding == encoding
            assert same_bits(matrix.to_float32(), values[f"model.layers.0.mlp.experts.2.{name}_proj.weight"])


@pytest.mark.slow
def test_a_mixed_container_computes_its_values_at_any_cache_size(sandbox, tmp_path):
    """Every expert is chosen, and all positions: rounded activations would flip a choice now and then."""
    sizes = {"moe_intermediate_size": 2000, "n_routed_experts": 6, "num_experts_per_tok": 6, "index_topk": 300}
    sizes |= {"intermediate_size": 128}  # 96 columns would pass for groups of 48
    values = write_container(tmp_path / "m", mixed, **sizes)
    layouts = Blocks(read_manifest(tmp_path / "m")).layouts[:-1]
    assert any(len({run.file for run in layout.runs}) > 1 for layout in layouts)
    assert any(each.offset % 16 for layout in layouts for each in layout.placed.values())
    expected, logits = logits_of(write_twin(tmp_path / "twin", values, **tiny.GLM | sizes)), logits_of(tmp_path / "m")
    assert 0 < np.linalg.norm(logits - expected) < 0.04 * np.linalg.norm(expected)
    sandbox.colibrid("stop")
    sandbox.serve("9M")
    assert same_bits(logits_of("m", tiny.TOKENS[:50], prefill_chunk=3), logits[:50])
    assert sandbox.model_status("m")["misses"] > 50
    sandbox.colibrid("verify", "m")


def test_an_fp8_checkpoint_is_served_as_it_is(sandbox, tmp_path):
    sizes = tiny.REFERENCES["deepseek"] | {"moe_intermediate_size": 200, "n_group": 1, "num_experts_per_tok": 12}
    values = write_fp8(tmp_path / "m", shards=3, **sizes)
    expected = logits_of(write_twin(tmp_path / "twin", values, **sizes))
    np.testing.assert_allclose(logits_of(tmp_path / "m"), expected, atol=0.01)  # its KV is float16
    sandbox.colibrid("stop")
    sandbox.serve(SMALLEST_RAM)
    assert same_bits(logits_of("m", prefill_chunk=1), logits_of("m"))


@pytest.mark.parametrize(("declarations", "expected"), [({}, "int8-row-v1"), ({"self_attn.indexer.wk": FP8[:-3]}, FP8)])
def test_sizes_that_fit_both_int8_and_fp8_are_int8_unless_declared(tmp_path, declarations, expected):
    named = {f"model.layers.0.{name}.weight": declared for name, declared in declarations.items()}
    write_container(tmp_path, lambda _: "int8-row-v1", declarations=named, hidden_size=256, index_head_dim=2)
    assert read_manifest(tmp_path).dense["model.layers.0.self_attn.indexer.wk.weight"].encoding == expected


@pytest.mark.parametrize(
    ("nbytes", "scales", "declared", "message"),
    [
        (64 * 98, 1, None, "encoded as e8-iq3-lattice, which is not supported"),
        (777, 64, "int4-rans256-g0", "encoded as int4-rans256-g0, which is not supported"),
        (777, 64, None, r"777 bytes and 64 scales, which fit no encoding of the \(64, 40\)"),
        (64 * 20, 65, None, "65 scales, which fit no encoding"),
        (64 * 20, 64, "int8-row", "nor its declared int8-row"),
        (64 * 20, 0, None, "is U8, with no scales"),
    ],
)
def test_other_encodings_are_refused_by_name(tmp_path, nbytes, scales, declared, message):
    write_container(tmp_path, g64)
    shard = next(path for path in tmp_path.glob("out-*") if DOWN in load_file(path))
    tensors = load_file(shard) | {DOWN: np.zeros(nbytes, np.uint8), f"{DOWN}.qs": np.ones(scales, np.float32)}
    declarations = {"colibri.fmt": json.dumps({DOWN: declared})} if declared else None
    save_file({name: values for name, values in tensors.items() if values.size}, shard, declarations)
    with pytest.raises(ColibriError, match=f"{DOWN} in .*{message}"):
        read_manifest(tmp_path)


def test_without_an_indexer_the_context_ends_where_the_answer_would_differ(sandbox, tmp_path):
    write_container(tmp_path / "whole", g64)
    write_container(tmp_path / "bare", g64, keep=lambda name: "indexer" not in name)
    write_container(tmp_path / "dense", g64, index_topk=1000)
    whole, bare, dense = (logits_of(tmp_path / name, context=300) for name in ("whole", "bare", "dense"))
    assert same_bits(bare, dense)
    assert same_bits(bare[:40], whole[:40])
    assert not np.allclose(bare[40:], whole[40:], atol=0.1)
    ways_on = r"colibrid add PATH --indexer SOURCE.*--context"
    assert re.search(f"holds 40.*{ways_on}", sandbox.client("run", "bare", "x" * 50, code=1).stderr)
    cut = sandbox.client("run", "bare", "Hi", "--max-tokens=60", "--ignore-eos", "--json")
    assert re.search(f"40 tokens is full.*{ways_on}", cut.stderr)
    for name, warnings in [("bare", 1), ("whole", 0)]:
        result = sandbox.client("run", name, "Hi", "--max-tokens=60", "--context=99", "--ignore-eos", "--json")
        assert result.stderr.count("past 40 tokens it attends to every position") == warnings


def test_an_int4_head_is_warned_of_and_a_head_that_arrives_later_is_found(sandbox, tmp_path):
    write_container(tmp_path / "m", lambda _: "int4-row-v1")
    head = (tmp_path / "m/out-mtp-00000.safetensors").rename(tmp_path / "head")
    assert "MTP" not in sandbox.colibrid("add", tmp_path / "m").stderr
    head.rename(tmp_path / "m/out-mtp-00000.safetensors")
    assert sandbox.answer("m", "Hi", "--draft=1", "--max-tokens=3", "--ignore-eos")["drafted_tokens"]
    assert "MTP head is stored at int4" in sandbox.colibrid("add", tmp_path / "m").stderr
    assert "`colibrid add` serves it as it is" in sandbox.colibrid("pull", tmp_path / "m", "--name=x", code=1).stderr


def test_colibris_usage_file_counts_layers_without_the_head(tmp_path):
    write_container(tmp_path, g64)
    (tmp_path / ".coli_usage").write_text(f"-1 4 12\n-2 1 {engine_id('glm_moe_dsa')}\n1 0 8\n4 11 2\n")
    assert engine_id("glm_moe_dsa") == 3815245270
    assert read_usage(read_manifest(tmp_path)).rates[[0, -1]].tolist() == [1, 0.25]


def test_checksums_are_not_lost_in_silence_when_a_shard_goes(sandbox, tmp_path):
    write_container(tmp_path / "m", g64)
    (tmp_path / "m/model.safetensors.index.json").write_text('{"weight_map": {"a": "model-1-of-141.safetensors"}}')
    sandbox.colibrid("verify", tmp_path / "m")
    (tmp_path / "m/out-mtp-00000.safetensors").unlink()
    assert "out-mtp-00000.safetensors is missing" in sandbox.client("run", "m", "Hi", code=1).stderr
    assert "--accept" in sandbox.colibrid("verify", "m", code=1).stderr
    sandbox.colibrid("verify", "m", "--accept")
    assert "Warning" not in sandbox.client("run", "m", "Hi", "--max-tokens=1", "--json").stderr
