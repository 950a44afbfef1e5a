"""DeepSeek V4's attention: one head that is both key and value, over a short window and a compressed past."""

from typing import NamedTuple

from colibri_client.layers.indexer import require_compressed_heads
from colibri_client.layers.norm import unweighted_norm
from colibri_client.layers.parts import Layer
from colibri_client.layers.rope import Rope
from colibri_kernels.common.layout import KV_BLOCK, MAX_HEAD_DIM, compressed_values, compressor_values, padded
from colibri_kernels.ops import Buffer, OpList, attention, compressed, dense, sparse
from colibri_kernels.ops.attention import Heads, Selection
from colibrid.common.errors import ColibriError


def _require_room_for(rope: Rope, dim: int) -> None:
    if rope.dim % 2 or not 0 < rope.dim <= dim:
        raise ColibriError(f"config.json needs an even qk_rope_head_dim, of at most {dim}")


def _rotate(ops: OpList, x: Buffer, heads: int, dim: int, table: Buffer) -> None:
    """RoPE turns the last values of each head."""
    ops.add(attention.Rotate(x, dim - table.width, heads, dim, table, is_interleaved=True))


class Compressor:
    """Pools each group of `ratio` positions into one row. If groups overlap, each takes in the one before it too."""

    def __init__(self, layer: Layer, name: str, dim: int, ratio: int, overlaps: bool, rope: Rope) -> None:
        width = (1 + overlaps) * dim
        self.ratio = ratio
        self.kv = layer.parts.kv.reserve(compressed_values(dim, ratio))
        self._state = layer.parts.kv.reserve_recurrent(compressor_values(dim, overlaps))
        self._matrices = [layer.matrix(f"{name}.{each}_proj", width) for each in ("kv", "gate")]
        self._biases = layer.tensor(f"{name}.position_bias", ratio, width)
        self._norm = layer.norm(f"{name}.kv_norm", dim)
        self._dim = dim
        self._overlaps = overlaps
        self._rope = rope

    def write_kv(self, ops: OpList, x: Buffer) -> None:
        members = ops.matmul("values and gates", self._matrices, x)
        rows = ops.buffer("compressed rows", padded(self._dim))
        ops.add(compressed.Compress(members, self._dim, self._biases, self._overlaps, self._state, rows))
        self._norm.record_in_place(ops, rows)
        _rotate(ops, rows, 1, self._dim, self._rope.record(ops, shift=1 - self.ratio))  # at the group's first position
        ops.add(compressed.AppendCompressed(rows, self._dim, self.ratio, self.kv))


class CompressedIndexer:
    """Chooses `count` groups by keys from a compressor of its own. Its scores' constant factors are left out."""

    def __init__(self, layer: Layer, heads: Heads, query_rank: int, ratio: int, count: int, rope: Rope) -> None:
        require_compressed_heads(heads)
        _require_room_for(rope, heads.dim)
        name = "self_attn.compressor.indexer"
        self._keys = Compressor(layer, name, heads.dim, ratio, True, rope)
        self._query = layer.matrix(f"{name}.q_b_proj", heads.queries * heads.dim, query_rank)
        self._weights = layer.matrix(f"{name}.scorer.weights_proj", heads.queries)
        self._heads = heads
        self._rope = rope
        self._selection = Selection((count + 1) * ratio - 1, ratio)

    def choose(self, ops: OpList, x: Buffer, query_latents: Buffer) -> Selection:
        heads = self._heads
        self._keys.write_kv(ops, x)
        queries = ops.matmul("index queries", [self._query], query_latents)
        _rotate(ops, queries, heads.queries, heads.dim, self._rope.record(ops))
        weights = ops.matmul("index weights", [self._weights], x)
        ops.add(compressed.SelectCompressed(queries, weights, heads, self._keys.kv, self._selection))
        return self._selection


class CompressedSizes(NamedTuple):
    heads: Heads
    window: int
    query_rank: int
    output_groups: int  # of heads, each of which has its own first matrix of the output
    output_rank: int


class CompressedAttention:
    def __init__(
        self,
        layer: Layer,
        sizes: CompressedSizes,
        rope: Rope,
        compressor: Compressor | None = None,
        indexer: CompressedIndexer | None = None,
    ) -> None:
        heads, _, dim = sizes.heads
        if dim > MAX_HEAD_DIM or heads * dim % sizes.output_groups:
            raise ColibriError(f"config.json needs a head_dim of at most {MAX_HEAD_DIM}, and o_groups of equal sizes")
        _require_room_for(rope, dim)
        low_rank = sizes.output_groups * sizes.output_rank
        self._norm = layer.input_norm("input_layernorm")
        self._query_down = layer.matrix("self_attn.q_a_proj", sizes.query_rank)
        self._latent_norm = layer.norm("self_attn.q_a_norm", sizes.query_rank)
        self._query = layer.matrix("self_attn.q_b_proj", heads * dim, sizes.query_rank)
        self._query_norm = unweighted_norm(dim, layer.eps)
        self._row = layer.matrix("self_attn.kv_proj", dim)
        self._row_norm = layer.norm("self_attn.kv_norm", dim)
        self._sinks = layer.vector("self_attn.sinks", heads)
        self._output_down = layer.matrix("self_attn.o_a_proj", low_rank, heads * dim // sizes.output_groups)
        self._output = layer.matrix("self_attn.o_b_proj", layer.dim, low_rank)
        self._sizes = sizes
        self._rope = rope
        self._compressor = compressor
        self._indexer = indexer
        layer.parts.kv.start_page()
        # An MTP head starts one position behind the model.
        self._recent = layer.parts.kv.reserve(KV_BLOCK * padded(dim), sizes.window + 1)

    def write_kv(self, ops: OpList, residual: Buffer) -> Buffer:
        """Store the window's rows. Return the normed input."""
        dim = self._sizes.heads.dim
        x = self._norm.record(ops, residual)
        rows = ops.matmul("keys and values", [self._row], x)
        self._row_norm.record_in_place(ops, rows)
        _rotate(ops, rows, 1, dim, self._rope.record(ops))
        ops.add(sparse.AppendRows(rows, 0, 1, dim, self._recent))
        return x

    def _attend(self, ops: OpList, x: Buffer) -> Buffer:
        heads, _, dim = self._sizes.heads
        latents = self._latent_norm.record(
            ops, ops.matmul("query latents", [self._query_down], x), into="query latents"
        )
        if self._compressor:
            self._compressor.write_kv(ops, x)
        selection = self._indexer.choose(ops, x, latents) if self._indexer else None
        queries = ops.matmul("queries", [self._query], latents)
        self._query_norm.record_in_place(ops, queries, 0, heads)
        _rotate(ops, queries, heads, dim, self._rope.record(ops))
        attended = ops.activations("attended", heads * dim)
        past, ratio = (self._compressor.kv, self._compressor.ratio) if self._compressor else (self._recent, 0)
        seen = (self._recent, self._sizes.window, past, ratio, selection)
        ops.add(compressed.AttendCompressed(queries, self._sizes.heads, *seen, self._sinks, dim**-0.5, attended))
        # The values were turned as keys. Turning them back leaves only their distances from the query.
        _rotate(ops, attended, heads, dim, self._rope.reversed().record(ops))
        return attended

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        with ops.stage("attention"):
            attended = self._attend(ops, self.write_kv(ops, residual))
            columns = self._output.columns
            products = ops.buffer(f"products of {columns}", padded(columns))
            low_rank = ops.activations("low rank", columns)
            ops.add(dense.GroupedMatmul(self._output_down, attended, self._sizes.output_groups, products))
            ops.add(dense.Copy(products, columns, low_rank))
            ops.add(dense.Quantize(low_rank, columns))
            ops.add(dense.MatmulAdd(self._output, low_rank, scale, total))
