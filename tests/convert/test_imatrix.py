"""`pull --imatrix`."""

import contextlib
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibrid.common.errors import ColibriError
from colibrid.convert import writer
from colibrid.convert.pull import pull
from colibrid.formats.folders import read_manifest
from colibrid.formats.imatrix import read_imatrix
from tests.convert.test_pull import values_of
from tests.support import tiny

DIM, HIDDEN, EXPERTS = 128, 96, 4
SIZES = {"hidden_size": DIM, "intermediate_size": HIDDEN, "num_local_experts": EXPERTS}


def statistics(seed=0, layers=tiny.CONFIG["num_hidden_layers"]):
    """Mean squares of each matrix's inputs, by llama.cpp's names. Some columns are far larger, as in real models."""
    random = np.random.default_rng(seed)
    found = {}
    for layer in range(layers):
        inputs, hidden = (random.lognormal(0, 2, (EXPERTS, width)).astype(np.float32) for width in (DIM, HIDDEN))
        kinds = {"ffn_gate_exps": inputs, "ffn_up_exps": inputs, "ffn_down_exps": hidden, "attn_q": inputs[:1]}
        found |= {f"blk.{layer}.{kind}.weight": squares.copy() for kind, squares in kinds.items()}
    return found


def write_new(path, squares, count=4096.0, has_counts=True):
    file = gguf.GGUFWriter(path, "imatrix")
    for name, each in squares.items():
        file.add_tensor(f"{name}.in_sum2", each * np.float32(count))
        file.add_tensor(f"{name}.counts", np.full((len(each) if has_counts else 1, 1), count, np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


def write_converted(path, squares):
    """As llama-imatrix converts an older file."""
    return write_new(path, squares, 8.0, has_counts=False)


def write_old(path, squares):
    entries = (
        struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 8, each.size) + (8 * each).tobytes()
        for name, each in squares.items()
    )
    path.write_bytes(struct.pack("<i", len(squares)) + b"".join(entries) + struct.pack("<ii4s", 8, 4, b"text"))
    return path


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "source", **SIZES)


def errors_of(source, folder, squares):
    """Of one expert's gate and of one attention matrix, and of what that expert's up and down make together."""
    results = []
    for manifest in (read_manifest(source), read_manifest(folder)):
        gate, up, down = (values_of(manifest, each) for each in manifest.experts[EXPERTS + 2].matrices.values())
        query = values_of(manifest, manifest.dense["model.layers.1.self_attn.q_proj.weight"])
        inputs, hidden = (np.sqrt(squares[f"blk.1.ffn_{kind}_exps.weight"][2]) for kind in ("up", "down"))
        results.append(
            [gate * inputs, query * np.sqrt(squares["blk.1.attn_q.weight"]), (down * hidden) @ (up * inputs)]
        )
    return np.array(
        [np.linalg.norm(ours - exact) / np.linalg.norm(exact) for exact, ours in zip(*results, strict=True)]
    )


@pytest.mark.parametrize("write", [write_new, write_converted, write_old])
@pytest.mark.parametrize("quant", ["int4", "int3-experts"])
def test_it_lowers_the_errors_that_matter(tmp_path, source, write, quant):
    squares = statistics()
    pull(source, quant, tmp_path / "plain")
    pull(source, quant, tmp_path / "weighed", imatrix=write(tmp_path / "важность 1.imatrix", squares))
    pull(source, quant, tmp_path / "misled", imatrix=write(tmp_path / "other", statistics(1)))
    plain, weighed, misled = (errors_of(source, tmp_path / each, squares) for each in ("plain", "weighed", "misled"))
    is_searched = np.array([True, quant == "int4", True])  # int8 attention gains nothing
    assert (weighed < 0.85 * plain)[is_searched].all()
    assert (misled > plain)[is_searched].all()


def test_an_expert_that_no_token_chose_is_rounded_as_without_one(tmp_path, source):
    squares = statistics()
    for each in squares.values():
        each[2:3] = 0
    pull(source, "int4-experts", tmp_path / "plain")
    pull(source, "int4-experts", tmp_path / "weighed", imatrix=write_new(tmp_path / "i.gguf", squares))
    plain, weighed = (read_manifest(tmp_path / each) for each in ("plain", "weighed"))
    for index in range(EXPERTS):
        for name, matrix in plain.experts[index].matrices.items():
            is_same = (values_of(plain, matrix) == values_of(weighed, weighed.experts[index].matrices[name])).all()
            assert is_same == (index == 2)


def test_the_command_keeps_pulls_with_and_without_one_apart(sandbox, tmp_path, source):
    partial = write_new(tmp_path / "a.gguf", statistics(layers=1))
    flags = ("pull", source, "--name=m", "--quant=int3-experts")
    assert "has nothing for 1 of the layers" in sandbox.colibrid(*flags, "--imatrix", partial).stderr
    assert sandbox.answer("m", "Hi", "--max-tokens=2", "--ignore-eos")
    assert "Already have" in sandbox.colibrid(*flags, "--imatrix", partial).stderr
    assert "pulled with --imatrix" in sandbox.colibrid(*flags, code=1).stderr
    other = write_new(tmp_path / "b.gguf", statistics())
    assert "pulled with another --imatrix" in sandbox.colibrid(*flags, "--imatrix", other, code=1).stderr
    sandbox.colibrid("verify", "m")


def test_an_unfinished_pull_is_resumed_only_with_the_same_one(tmp_path, monkeypatch):
    source = tiny.write_model(tmp_path / "source", shards=2, **SIZES)
    imatrix = write_new(tmp_path / "i.gguf", statistics())
    pull(source, "int4", tmp_path / "whole", imatrix=imatrix)
    write = writer.write

    def write_one_shard(*arguments):
        monkeypatch.setattr(writer, "write", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        write(*arguments)

    monkeypatch.setattr(writer, "write", write_one_shard)
    with pytest.raises(KeyboardInterrupt):
        pull(source, "int4", tmp_path / "out", imatrix=imatrix)
    monkeypatch.undo()
    with pytest.raises(ColibriError, match=r"unfinished pull .* --quant int4, with --imatrix"):
        pull(source, "int4", tmp_path / "out")
    pull(source, "int4", tmp_path / "out", imatrix=imatrix)
    assert read_manifest(tmp_path / "out").identity == read_manifest(tmp_path / "whole").identity


@pytest.mark.parametrize(
    ("squares", "message"),
    [
        (
            {"blk.0.ffn_down_exps.weight": np.ones((EXPERTS + 1, HIDDEN), np.float32)},
            "has 480 values for blk.0.ffn_down",
        ),
        ({"blk.0.attn_q.weight": np.ones((1, DIM), np.float32)}, "nothing for this one's feed-forward"),
        ({"blk.0.ffn_down_exps.weight": np.full((EXPERTS, HIDDEN), np.nan, np.float32)}, "is damaged"),
        ({}, "is not an importance matrix"),
    ],
)
@pytest.mark.parametrize("write", [write_new, write_old])
def test_one_that_does_not_fit_is_refused_and_leaves_nothing(tmp_path, source, write, squares, message):
    with pytest.raises(ColibriError, match=message):
        pull(source, "int4", tmp_path / "out", imatrix=write(tmp_path / "i", squares))
    assert not (tmp_path / "out").exists()


@given(
    write=st.sampled_from([write_new, write_old]),
    end=st.integers(0, 2000),
    at=st.integers(0, 300),
    byte=st.integers(0, 255),
)
def test_a_file_that_is_cut_short_is_refused_whatever_else_it_holds(tmp_path_factory, write, end, at, byte):
    path = write(tmp_path_factory.getbasetemp() / "damaged", {"blk.0.attn_q.weight": np.ones((1, 600), np.float32)})
    data = bytearray(path.read_bytes())
    path.write_bytes(data[:end])
    with pytest.raises(ColibriError):
        read_imatrix(path)
    data[at] = byte
    path.write_bytes(data)
    with contextlib.suppress(ColibriError):
        assert all(entry.sums.dtype == np.float32 for entry in read_imatrix(path).values())
