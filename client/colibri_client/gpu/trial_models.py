"""Small random models that have every kind of layer between them, for `checks.py`."""

from collections.abc import Callable, Iterator

from colibri_client.gpu.trials import RandomWeights, Trial
from colibri_client.layers.attention import Attention
from colibri_client.layers.block_residuals import Blocks, MessageGate, NormOfBlocks
from colibri_client.layers.compressed_attention import (
    CompressedAttention,
    CompressedIndexer,
    CompressedSizes,
    Compressor,
)
from colibri_client.layers.decoder import Decoder
from colibri_client.layers.delta_net import GatedDeltaNet
from colibri_client.layers.indexer import Indexer, PooledIndexer
from colibri_client.layers.kimi_delta import KimiDeltaAttention
from colibri_client.layers.latent import LatentAttention
from colibri_client.layers.looped import BlockLayer, LoopedStack
from colibri_client.layers.mlp import Mlp
from colibri_client.layers.moe import ExpertBiases, SparseMoe
from colibri_client.layers.ngrams import NgramEmbedding, NgramHash
from colibri_client.layers.parts import KVLayout, Layer, Parts, Sublayer
from colibri_client.layers.relative_attention import RelativeAttention, RelativeSizes
from colibri_client.layers.rope import Rope
from colibri_client.layers.routers import SigmoidRouter, SoftmaxRouter, SqrtSoftplusRouter
from colibri_client.layers.sandwich import Sandwich
from colibri_client.layers.short_convolution import ShortConvolution
from colibri_client.layers.sinkhorn_streams import SinkhornMixer, SinkhornStreams, hyper_connected
from colibri_client.layers.sparse_attention import GroupIndexer, SparseAttention
from colibri_client.layers.streams import HyperConnection, StreamMixer, Streams
from colibri_client.layers.vision import PlainMlp
from colibri_kernels.common.layout import padded
from colibri_kernels.cuda.tuning import VECTOR_MAX_TOKENS
from colibri_kernels.ops import GELU_TANH, SILU, Activation, OpList, dense
from colibri_kernels.ops.attention import Heads, LatentHeads
from colibri_kernels.ops.mixture import RunExperts
from colibri_kernels.ops.recurrent import DeltaHeads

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
    yield _image_trial(kv_encoding)


def _image_trial(kv_encoding: str) -> Trial:
    """Attention whose tokens see each other, in a window, and a vision tower's MLP."""
    spans = [range(250, 260), range(3)]
    weights = RandomWeights("f32")
    layer = Layer(Parts(weights, weights, KVLayout(is_quantised=kv_encoding == "f16")), 0, _DIM, 1e-6)
    attention = Attention(layer, Heads(2, 1, 12), Rope(8, 1e4), window=7, sees_images_whole=True)
    ops = OpList(sum(map(len, spans)), 0, has_images=True)
    residual = ops.buffer("residual", padded(_DIM))
    ops.add(dense.Embed(weights.matrix("", _VOCABULARY, _DIM), 1.0, residual))
    for sublayer in (attention, PlainMlp(layer, 40)):
        sublayer.record(ops, residual, 1.0, residual)
    return Trial(ops, weights, spans, _VOCABULARY)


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


def _trials_of(build: Callable[[Parts, RandomWeights], Decoder], kv_encoding: str) -> Iterator[Trial]:
    for spans in _BATCHES:
        weights = RandomWeights("f32")
        parts = Parts(weights, weights, KVLayout(is_quantised=kv_encoding == "f16"))
        ops = OpList(sum(map(len, spans)), 2)
        build(parts, weights).record(ops)
        if ops.tokens > VECTOR_MAX_TOKENS:  # A trial can run experts only in a small batch.
            ops.ops = [(op, stage) for op, stage in ops.ops if not isinstance(op, RunExperts)]
        yield Trial(ops, weights, spans, _VOCABULARY, parts.kv.recurrent_bytes)


def _compressed_model(parts: Parts, weights: RandomWeights) -> Decoder:
    streams = SinkhornStreams(number=3, dim=_DIM - 1, iterations=4, eps=1e-6)
    layers = [Layer(parts, number, streams.dim, 1e-6) for number in range(3)]
    sizes = CompressedSizes(Heads(10, 1, 22), window=230, query_rank=24, output_groups=2, output_rank=13)
    rope = Rope(8, 1e4)

    def sparse(layer: Layer) -> Sublayer:
        compressor = Compressor(layer, "", 22, 3, True, rope)
        return CompressedAttention(
            layer, sizes, rope, compressor, CompressedIndexer(layer, Heads(35, 1, 12), 24, 3, 60, rope)
        )

    def heavy(layer: Layer) -> Sublayer:
        return CompressedAttention(layer, sizes, rope, Compressor(layer, "", 22, 43, False, rope))

    def pooled(layer: Layer) -> Sublayer:
        indexer = PooledIndexer(layer, Heads(5, 1, 12), 24, count=255, pool=3)
        return LatentAttention(
            layer, LatentHeads(3, 40, 12, 0, 10), 24, None, is_interleaved=True, gain=1.0, indexer=indexer
        )

    def mixture(layer: Layer) -> Sublayer:
        table = weights.random.random((_VOCABULARY, 5)).argsort()[:, :2].copy() if layer.number else None
        router = SqrtSoftplusRouter(layer.matrix("", 5), 2, layer.vector("", 5), table, layer.vector("", 5))
        return SparseMoe(layer, router, 24)

    sublayers = [
        *hyper_connected(layers[0], streams, sparse, mixture),
        *hyper_connected(layers[1], streams, heavy, mixture),
        *hyper_connected(layers[2], streams, pooled, lambda layer: KimiDeltaAttention(layer, 2, 37, 4, -5.0)),
    ]
    final_mixer = SinkhornMixer(weights, "", streams, layers[0].norm(""), is_final=True)
    table = weights.matrix("", _VOCABULARY, streams.dim)
    return Decoder(table, sublayers, final_mixer, table, 512, streams=streams.number)


def compressed_trials(kv_encoding: str) -> Iterator[Trial]:
    """A model with compressed attention, hash routing, mHC, pooled index keys and Kimi Delta Attention."""
    return _trials_of(_compressed_model, kv_encoding)


def _looped_model(parts: Parts, weights: RandomWeights) -> Decoder:
    def block_layer(number: int, window: int | None) -> BlockLayer:
        layer = Layer(parts, number, _DIM - 1, 1e-6)
        sizes = RelativeSizes(Heads(4, 2, 20), window, window or 70, 5, 3, 4.0, 2.0, log_floor=100, log_alpha=0.1)
        router = SigmoidRouter(layer.matrix("", 5), 2, layer.vector("", 5), 1, 1, True, layer.vector("", 5))
        query = layer.vector("", layer.dim)
        convolutions = [ShortConvolution(layer, "", layer.dim, sizes.taps, passes=2) for _ in range(2)]
        mixture = SparseMoe(layer, router, 24, activation=SILU._replace(gate_cap=1.5, up_cap=2.0))
        gates = [MessageGate(layer, "", query, rank=9)] * 4
        attention = RelativeAttention(layer, sizes, passes=2)
        return BlockLayer([query], [layer.norm("")], attention, convolutions[0], query, mixture, convolutions[1], gates)

    blocks = Blocks("blocks", 3, _DIM - 1)
    norm = Layer(parts, 0, blocks.dim, 1e-6).norm("")
    stack = LoopedStack(norm, {0: block_layer(0, 280), 1: block_layer(1, None)}, blocks, 1, range(1, 2), passes=2)
    table = weights.matrix("", _VOCABULARY, blocks.dim)
    return Decoder(table, [stack], NormOfBlocks(blocks, norm.weight, norm), table, 512)


def looped_trials(kv_encoding: str) -> Iterator[Trial]:
    """A model with a loop, attention residuals, relative positions and short convolutions."""
    return _trials_of(_looped_model, kv_encoding)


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
