"""Before a client trusts a card, it checks every kernel that its model needs against the CPU, on small random layers.

A check that has passed is noted beside the compiled kernels, and runs again only with another card, driver or build.
"""

from collections.abc import Iterator
from contextlib import suppress

import xxhash

from colibri_client.gpu.card import Card
from colibri_client.gpu.trials import RandomWeights, Trial
from colibri_client.layers.attention import Attention
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.delta_net import GatedDeltaNet
from colibri_client.layers.indexer import Indexer
from colibri_client.layers.latent import LatentAttention
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.moe import ExpertBiases, SparseMoe
from colibri_client.layers.ngrams import NgramEmbedding, NgramHash
from colibri_client.layers.parts import KVLayout, Layer, Parts, Sublayer
from colibri_client.layers.rope import Rope
from colibri_client.layers.routers import SigmoidRouter, SoftmaxRouter
from colibri_client.layers.sandwich import Sandwich
from colibri_client.layers.sparse_attention import GroupIndexer, SparseAttention
from colibri_client.layers.streams import HyperConnection, StreamMixer, Streams
from colibri_kernels.common.layout import padded
from colibri_kernels.cpu.pool import Pool
from colibri_kernels.cuda.library import library_path
from colibri_kernels.cuda.tuning import VECTOR_MAX_TOKENS
from colibri_kernels.ops import GELU_TANH, Activation, OpList, dense
from colibri_kernels.ops.attention import Heads, LatentHeads
from colibri_kernels.ops.recurrent import Convolve, DeltaHeads
from colibri_kernels.ops.sparse import AppendRows
from colibri_kernels.ops.streams import NormStreams
from colibri_kernels.quant.encodings import encoding_named
from colibrid.common.errors import GpuError
from colibrid.gpu.driver import driver_version

_DIM = 48
_OPTIONAL_TENSORS = ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.1.self_attn.k_b_proj.weight")
_VOCABULARY = 64  # whole panels, since noise would fill a tile's padding too
# Two sequences, one of them past a split. The second batch is large enough for the kernels of prefill.
_BATCHES = ([range(300, 302), range(5, 6)], [range(250, 250 + VECTOR_MAX_TOKENS), range(3)])


def _sublayers(parts: Parts, has_experts: bool) -> list[Sublayer]:
    first, second = Layer(parts, 0, _DIM, 1e-6), Layer(parts, 1, _DIM, 1e-6)
    rope = Rope(8, 1e4)
    heads = LatentHeads(queries=3, rank=40, nope=12, rotary=8, value=10)
    norms = {"q": first.norm("q", 20)}
    grouped = Attention(first, Heads(4, 2, 20), rope, norms=norms, window=280, has_bias=True)
    indexer = Indexer(first, Heads(9, 1, 12), 24, rope, count=260, is_interleaved=True)
    sublayers: list[Sublayer] = [
        Sandwich([grouped, Mlp(first, 40, activation=GELU_TANH)], first.norm("sandwich"), total_scale=0.5),
        Attention(second, Heads(3, 1, 12), rope, is_gated=True, sinks=second.vector("", 3)),
        Mlp(second, 40, output_gate=second.matrix("", 1)),
        LatentAttention(first, heads, 24, rope, is_interleaved=True, gain=1.0, indexer=indexer),
        LatentAttention(second, heads, None, rope, is_interleaved=False, gain=1.0),
    ]
    if has_experts:
        sigmoid = SigmoidRouter(second.matrix("", 8), 3, second.vector("", 8), 4, 2, True, second.vector("", 8))
        softmax = SoftmaxRouter(first.matrix("", 5), 2)
        biases = ExpertBiases.of(first.tensor("", 5, 24), first.tensor("", 5, 24), first.tensor("", 5, _DIM))
        clamped = Activation(1.702, cubic=0.0, limit=1.5, up_offset=1.0)
        sublayers += [SparseMoe(first, softmax, 24, activation=clamped, biases=biases), SparseMoe(second, sigmoid, 24)]
    return sublayers


def core_trials(kv_encoding: str) -> Iterator[Trial]:
    """A model with every kind of layer that the core library serves."""
    for spans in _BATCHES:
        tokens = sum(map(len, spans))
        weights = RandomWeights("f32", _OPTIONAL_TENSORS)
        parts = Parts(weights, weights, KVLayout(is_quantised=kv_encoding == "f16"))
        table = weights.matrix("", _VOCABULARY, _DIM)
        sublayers = _sublayers(parts, has_experts=tokens <= VECTOR_MAX_TOKENS)
        ops = OpList(tokens, 2)
        Decoder(table, sublayers, Layer(parts, 0, _DIM, 1e-6).norm(""), table, 512, logit_cap=3.0).record(ops)
        yield Trial(ops, weights, spans, _VOCABULARY)


def hybrid_trials(kv_encoding: str) -> Iterator[Trial]:
    """A model with recurrent state, residual streams, and attention to groups of positions."""
    sizes = Streams(number=3, dim=_DIM - 1, rank=9, eps=1e-6, norm_offset=0.0)
    for spans in _BATCHES:
        weights = RandomWeights("f32")
        parts = Parts(weights, weights, KVLayout(is_quantised=kv_encoding == "f16"))
        mixer = StreamMixer(weights, "", sizes)
        layer = Layer(parts, 0, sizes.dim, sizes.eps, replaced_norms={"input_layernorm": mixer})
        rope = Rope(8, 1e4)
        indexer = GroupIndexer(layer, Heads(5, 1, 12), rope, budget=256, group=4)
        hashing = NgramHash(weights.integers("", 3), weights.integers("", 2), weights.integers("", 2), end_token=0)
        ngrams = NgramEmbedding(layer, sizes, weights.table("", 5), hashing, taps=2)
        sublayers: list[Sublayer] = [
            ngrams,
            HyperConnection(GatedDeltaNet(layer, DeltaHeads(2, 4, 11, 37), taps=4, has_tiled_heads=False), mixer),
            HyperConnection(SparseAttention(layer, Heads(18, 2, 20), rope, indexer), mixer),
        ]
        table = weights.matrix("", _VOCABULARY, sizes.dim)
        ops = OpList(sum(map(len, spans)), 2)
        Decoder(table, sublayers, mixer, table, 512, streams=sizes.number).record(ops)
        trial = Trial(ops, weights, spans, _VOCABULARY, parts.kv.recurrent_bytes)
        rows = ngrams.input(ops.tokens)
        trial.given[rows] = weights.random.standard_normal((rows.rows, rows.width))
        yield trial


def encoding_trials(encoding: str) -> Iterator[Trial]:
    """Rows of a matrix, and its products."""
    columns = 512
    for spans in _BATCHES:
        weights = RandomWeights(encoding)
        matrix = weights.matrix("", _VOCABULARY, columns)
        ops = OpList(sum(map(len, spans)), 0)
        rows = ops.buffer("rows", padded(columns))
        x = ops.activations("x", columns)
        ops.add(dense.Embed(matrix, 1.0, rows))
        ops.add(dense.Quantize(x, columns))
        ops.matmul("products", [matrix], x)
        trial = Trial(ops, weights, spans, _VOCABULARY)
        trial.given[x] = weights.random.standard_normal((x.rows, x.width))
        yield trial


def require_agreement(card: Card, pool: Pool, encodings: set[str], kv_encoding: str, op_types: set[type]) -> None:
    checks = {f"core with {kv_encoding}": core_trials(kv_encoding)}
    if op_types & {Convolve, NormStreams, AppendRows}:
        checks[f"hybrid layers with {kv_encoding}"] = hybrid_trials(kv_encoding)
    checks |= {encoding_named(name).kernels: encoding_trials(name) for name in sorted(encodings)}
    build = library_path("core")
    driver = driver_version()
    for name, trials in checks.items():
        key = xxhash.xxh3_128_hexdigest(f"{name} {build.name} {driver}".encode() + card.gpu.uuid)
        note = build.with_name(f"checked-{key}")
        if not note.exists():
            for trial in trials:
                if differences := list(trial.differences(card, pool)):
                    raise GpuError(f"{card.gpu.name} and the CPU disagree, in the check of {name}, on {differences[0]}")
            with suppress(OSError):  # then the next client checks again
                note.touch()
