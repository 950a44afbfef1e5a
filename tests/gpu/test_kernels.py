"""Each kernel against the CPU's, bit for bit, on random shapes."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from colibri_client.gpu import trial_models
from colibri_client.layers.attention import Attention
from colibri_client.layers.indexer import Indexer
from colibri_client.layers.latent import LatentAttention
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.moe import SparseMoe
from colibri_client.layers.parts import KVLayout, Layer, Parts
from colibri_client.layers.rope import Rope
from colibri_client.layers.routers import SoftmaxRouter
from colibri_kernels import ops
from colibri_kernels.common.layout import padded
from colibri_kernels.cuda.launches import attention as attention_launches
from colibri_kernels.cuda.library import load_library
from colibri_kernels.cuda.lowering import LOWERINGS
from colibri_kernels.ops import (
    OpList,
    attention,
    block_residuals,
    compressed,
    dense,
    mixture,
    recurrent,
    sparse,
    streams,
)
from colibri_kernels.ops.attention import Heads, LatentHeads
from colibri_kernels.quant.encodings import ENCODINGS
from tests.gpu.helpers import agree, random_weights
from tests.kernels.helpers import fitted

SEEDS = st.integers(0, 1000)
# Sequences that share a pass, each with a first position and some tokens.
SPANS = st.lists(st.tuples(st.integers(0, 700), st.integers(1, 12)), min_size=1, max_size=3).map(
    lambda pairs: [range(start, start + count) for start, count in pairs]
)


def products_agree(card, pool, encoding, shape, tokens, spread=1.0, seed=0):
    rows, columns = fitted(encoding, shape)
    weights = random_weights(pool, encoding, seed=seed)
    matrices = [weights.matrix("", rows, columns), weights.matrix("", 3, columns)]
    recorded = OpList(tokens, 0)
    x = recorded.activations("x", columns)
    total = recorded.buffer("total", padded(rows))
    recorded.add(dense.Embed(matrices[0], 1.5, recorded.buffer("rows", padded(columns))))
    recorded.add(dense.Quantize(x, columns))
    products = recorded.matmul("products", matrices, x)
    recorded.add(dense.MatmulAdd(matrices[0], x, 0.7, total))
    values = np.zeros((tokens, x.width))
    values[:, :columns] = spread * weights.random.standard_normal((tokens, columns))
    expected = agree(card, pool, recorded, weights, [range(tokens)], {x: values, total: 0.25}, rows)
    assert np.isfinite(expected.array(products)).all()
    assert expected.array(products).any() or spread < 1


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_has_the_cpus_bits(card, pool, encoding, monkeypatch):
    products_agree(card, pool, encoding, (150, 2300), 2)
    products_agree(card, pool, encoding, (150, 333), 75)
    if card.has_tensor_cores and (ENCODINGS[encoding].block or ENCODINGS[encoding].tile_bytes):
        monkeypatch.setattr(card, "has_tensor_cores", False)
        products_agree(card, pool, encoding, (150, 333), 75)


@given(
    encoding=st.sampled_from(["int4-tile-v1", "gguf-q4_k-v1", "gguf-q6_k-v1", "int4-g48-v1", "f32"]),
    shape=st.tuples(st.integers(1, 300), st.integers(1, 700)),
    tokens=st.sampled_from([1, 3, 16, 17, 64, 65]),
    spread=st.sampled_from([1.0, 0.0, 1e-20, 1e-35, 1e4]),  # as far as subnormals
    seed=SEEDS,
)
def test_products_of_any_shape(card, pool, encoding, shape, tokens, spread, seed):
    products_agree(card, pool, encoding, shape, tokens, spread, seed)


def layer_for(pool, dim, is_quantised=True, seed=0, encoding="f32", names=()):
    weights = random_weights(pool, encoding, names, seed)
    return Layer(Parts(weights, weights, KVLayout(is_quantised)), 0, dim, 1e-5)


def sublayer_agrees(card, pool, layer, sublayer, spans, spread=1.0):
    recorded = OpList(sum(map(len, spans)), 0)
    residual = recorded.buffer("residual", padded(layer.dim))
    sublayer.record(recorded, residual, 0.9, residual)
    values = np.zeros((recorded.tokens, residual.width), np.float32)
    values[:, : layer.dim] = spread * layer.parts.weights.random.standard_normal((recorded.tokens, layer.dim))
    expected = agree(card, pool, recorded, layer.parts.weights, spans, {residual: values})
    assert np.isfinite(expected.array(residual)).all()
    assert (expected.array(residual) != values).any()


@settings(max_examples=40)
@given(
    group=st.integers(1, 9),
    kv_heads=st.integers(1, 2),
    dims=st.tuples(st.integers(1, 40), st.integers(0, 21)),
    window=st.one_of(st.none(), st.integers(1, 600)),
    flags=st.tuples(st.booleans(), st.booleans()),
    spans=SPANS,
    seed=SEEDS,
)
@example(group=2, kv_heads=1, dims=(256, 0), window=None, flags=(True, False), spans=[range(255, 258)], seed=0)
@example(group=1, kv_heads=1, dims=(8, 0), window=3, flags=(True, True), spans=[range(245, 270)], seed=0)
def test_grouped_query_attention(card, pool, group, kv_heads, dims, window, flags, spans, seed):
    is_quantised, is_interleaved = flags
    rotary = 2 * dims[0]
    layer = layer_for(pool, 20, is_quantised, seed)
    heads = Heads(group * kv_heads, kv_heads, rotary + dims[1])
    norms = {"q": layer.norm("", heads.dim), "k": layer.norm("", kv_heads * heads.dim)}
    sublayer = Attention(layer, heads, Rope(rotary, 1e4), norms=norms, window=window, is_interleaved=is_interleaved)
    sublayer_agrees(card, pool, layer, sublayer, spans)


@settings(max_examples=25)
@given(
    heads=st.builds(
        LatentHeads, st.integers(1, 10), st.integers(1, 70), st.integers(1, 40), st.just(6), st.integers(1, 40)
    ),
    selected=st.one_of(st.none(), st.integers(1, 400)),
    index_heads=st.integers(1, 10),  # with few, many scores tie at 0
    encoding=st.sampled_from(["f32", "int4-tile-v1"]),
    is_transposed=st.booleans(),
    spans=SPANS,
    seed=SEEDS,
)
@example(
    heads=LatentHeads(2, 512, 8, 64, 8),
    selected=None,
    index_heads=1,
    encoding="f32",
    is_transposed=False,
    spans=[range(300, 301)],
    seed=0,
)
def test_latent_attention_and_its_indexer(
    card, pool, heads, selected, index_heads, encoding, is_transposed, spans, seed
):
    names = ["model.layers.0.self_attn.k_b_proj.weight"] * is_transposed
    layer = layer_for(pool, 20, encoding != "f32", seed, encoding, names)
    rope = Rope(heads.rotary, 1e4)
    indexer = Indexer(layer, Heads(index_heads, 1, 11), 9, rope, selected, is_interleaved=True) if selected else None
    sublayer = LatentAttention(layer, heads, 9, rope, is_interleaved=seed % 2 == 0, gain=1.3, indexer=indexer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_launches, "INDEX_SCORE_BYTES", 16384)  # a few tokens at a time
        sublayer_agrees(card, pool, layer, sublayer, spans)


@settings(max_examples=25)
@given(
    dims=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    activation=st.sampled_from([ops.SILU, ops.GELU_TANH]),
    spread=st.sampled_from([1.0, 1e-3, 1e4]),
    seed=SEEDS,
)
def test_feed_forward_networks(card, pool, dims, activation, spread, seed):
    layer = layer_for(pool, dims[0], seed=seed, encoding="int4-tile-v1")
    shared = Mlp(layer, dims[1], activation=activation)
    sublayer = SparseMoe(layer, SoftmaxRouter(layer.matrix("", 4), 2), dims[1], shared=shared, activation=activation)
    sublayer_agrees(card, pool, layer, sublayer, [range(3)], spread)


@given(
    groups=st.integers(1, 9),
    size=st.integers(2, 70),
    share=st.floats(0, 1),
    levels=st.sampled_from([2, 5, 10**6]),  # few make many ties
    renormalise=st.booleans(),
    seed=SEEDS,
)
def test_routers(card, pool, groups, size, share, levels, renormalise, seed):
    weights = random_weights(pool, seed=seed)
    experts = groups * size
    kept = 1 + seed % groups
    recorded = OpList(3, 0)
    logits = recorded.buffer("logits", padded(experts))
    first, second = (mixture.Routing(name, 1 + int(share * (min(20, kept * size) - 1))) for name in "ab")
    bias = weights.random.integers(2, size=experts).astype(np.float32) / 8
    recorded.add(mixture.RouteSoftmax(logits, experts, renormalise, first))
    recorded.add(mixture.RouteSigmoid(logits, bias, groups, kept, renormalise, second))
    recorded.add(mixture.ScaleRouting(second, weights.vector("", experts)))
    values = weights.random.integers(-levels, levels, (3, logits.width)) * 100 / levels
    agree(card, pool, recorded, weights, [range(3)], {logits: values * weights.random.choice([-1, 1], values.shape)})


def test_a_router_that_is_given_nans_still_chooses_distinct_experts(card, pool):
    weights = random_weights(pool)
    recorded = OpList(1, 0)
    logits = recorded.buffer("logits", 32)
    recorded.add(mixture.RouteSoftmax(logits, 32, True, mixture.Routing("a", 4)))
    agree(card, pool, recorded, weights, [range(1)], {logits: np.nan})


def test_every_op_has_a_lowering_but_the_tables_of_positions_and_the_rows_of_images():
    modules = (dense, attention, sparse, compressed, recurrent, streams, block_residuals, mixture)
    classes = {each for module in modules for each in vars(module).values() if hasattr(each, "_fields")}
    defined = {each.__name__ for each in classes if each.__module__ in {module.__name__ for module in modules}}
    not_ops = {"Heads", "DeltaHeads", "LatentHeads", "KVRegion", "Selection", "Routing", "ExpertShape", "PrefetchHint"}
    unlowered = defined - not_ops - {each.__name__ for each in LOWERINGS}
    assert unlowered == {"FillRopeTable", "FillLogScales", "PlaceImages", "RunExperts"}


def test_a_clients_checks_run_every_kernel(card, pool, emulator):
    optional = (trial_models.hybrid_trials, trial_models.compressed_trials, trial_models.looped_trials)
    libraries = ("core", "recurrent", "sparse", "compressed", "streams", "block_residuals", "clipping", "f32")
    for trials, kernels in (
        (
            [trial for of in (trial_models.core_trials, *optional) for kv in ("f16", "f32") for trial in of(kv)],
            {name for library in libraries for name in load_library(library)},
        ),
        (trial_models.encoding_trials("gguf-q4_k-v1"), load_library("q4_k").keys() - {"matrix_product"}),
    ):
        emulator.launched.clear()
        for trial in trials:
            assert list(trial.differences(card, pool)) == []
        assert kernels - emulator.launched.keys() == set()


@pytest.mark.parametrize("encoding", {each.kernels: name for name, each in ENCODINGS.items()}.values())
def test_a_clients_check_of_an_encoding_compares_real_numbers(card, pool, encoding):
    for trial in trial_models.encoding_trials(encoding):
        assert list(trial.differences(card, pool)) == []
        products = trial.expected.array(trial._operands()[-1])
        assert np.isfinite(products).all()
        assert len(np.unique(products)) > 40
