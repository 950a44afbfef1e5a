"""Qwen's per-layer embedding: rows of a huge table, chosen by hashes of the latest tokens, join the residual."""

from typing import NamedTuple

import numpy as np

from colibri_client.layers.delta_net import taps_by_vector
from colibri_client.layers.parts import Layer
from colibri_client.layers.streams import StreamNorm, Streams
from colibri_kernels.common.layout import Ints1D, Ints2D, activation_width, padded
from colibri_kernels.ops import Buffer, OpList, Table, dense, recurrent, streams
from colibrid.common.errors import ColibriError


class NgramHash(NamedTuple):
    """Each length of n-gram from 2 on has as many heads, and each head a range of the table's rows."""

    multipliers: Ints1D  # for the token itself, and then for each one before it
    first_rows: Ints1D
    row_counts: Ints1D
    end_token: int  # No n-gram reaches back past one. It stands in for the tokens that are missing.

    def rows_for(self, earlier: list[int], tokens: list[int]) -> Ints2D:
        reach = len(self.multipliers) - 1
        history = np.array(([self.end_token] * reach + earlier[-reach:])[-reach:] + tokens, np.int64)
        hashes = history[reach:] * self.multipliers[0]
        has_ended = np.zeros(len(tokens), bool)
        by_length = []
        for distance in range(1, reach + 1):
            before = history[reach - distance : -distance]
            has_ended |= before == self.end_token
            hashes = hashes ^ np.where(has_ended, self.end_token, before) * self.multipliers[distance]
            by_length.append(hashes)
        by_head = np.stack(by_length, axis=1).repeat(len(self.row_counts) // reach, axis=1)
        rows: Ints2D = by_head % self.row_counts + self.first_rows
        return rows


class NgramEmbedding:
    def __init__(self, layer: Layer, sizes: Streams, table: Table, hashing: NgramHash, taps: int) -> None:
        ranges = list(zip(hashing.first_rows.tolist(), hashing.row_counts.tolist(), strict=True))
        if not all(0 <= first < first + count <= table.rows for first, count in ranges):
            raise ColibriError(
                f"{table.name} has {table.rows} rows, and its hashes reach past them. Is one of its shards missing?"
            )
        weights = layer.parts.weights
        self.table = table
        self.scale = float(weights.vector(f"{table.name}.scale", 1)[0]) if f"{table.name}.scale" in weights else 1.0
        self.rows_for = hashing.rows_for
        self._sizes = sizes
        self._key = layer.matrix("ple.key_proj", sizes.width, len(ranges) * table.columns)
        self._value = layer.matrix("ple.value_proj", sizes.dim, self._key.columns)
        self._key_norm, self._query_norm, self._convolution_norm = (
            StreamNorm.of(weights, f"model.layers.{layer.number}.ple.norm_{name}", sizes)
            for name in ("key", "query", "conv")
        )
        # Its taps lie as far apart as the longest n-gram is long. Those between them are 0.
        dilation = len(hashing.multipliers)
        dilated = np.zeros((sizes.width, (taps - 1) * dilation + 1), np.float32)
        dilated[:, ::dilation] = layer.tensor("ple.conv1d.weight", sizes.width, 1, taps)[:, 0]
        self._taps = taps_by_vector(dilated)
        self._state = layer.parts.kv.reserve_recurrent((taps - 1) * dilation * padded(sizes.width))
        layer.parts.lookups.append(self)

    def input(self, tokens: int) -> Buffer:
        return Buffer(f"rows of {self.table.name}", tokens, activation_width(self._key.columns))

    def record(self, ops: OpList, residual: Buffer, scale: float, total: Buffer) -> None:
        sizes = self._sizes
        embedded = self.input(ops.tokens)
        gated = ops.buffer("gated n-gram values", padded(sizes.width))
        convolved = ops.buffer("convolved", padded(sizes.width))
        ops.add(dense.Quantize(embedded, self._key.columns))
        values = ops.matmul("n-gram values", [self._value], embedded)
        keys = self._key_norm.record(ops, ops.matmul("n-gram keys", [self._key], embedded), into="normed keys")
        queries = self._query_norm.record(ops, residual)
        ops.add(streams.GateByScore(queries, keys, values, sizes.number, sizes.dim, gated))
        ops.add(recurrent.Convolve(self._convolution_norm.record(ops, gated), self._taps, self._state, convolved))
        ops.add(dense.AddScaled(gated, 1.0, convolved))
        ops.add(dense.AddScaled(convolved, scale, total))
