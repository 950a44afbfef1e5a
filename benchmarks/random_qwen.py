"""A Q4_K_M GGUF with random weights, for timing. It has Qwen3-30B-A3B's shapes (18.6 GB), or Qwen3.6-35B-A3B's.

A token's embedding outweighs what the layers add, so routing is close to uniform: the worst case for any cache.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
from gguf import GGMLQuantizationType as Type

from benchmarks.random_gguf import Tensor, write_random


class Sizes(NamedTuple):
    layers: int = 48
    dim: int = 2048
    heads: int = 32
    kv_heads: int = 4
    head_dim: int = 128
    experts: int = 128
    top_k: int = 8
    hidden_dim: int = 768
    vocabulary: int = 151936
    is_hybrid: bool = False  # three layers in four are DeltaNets, and each has a shared expert


QWEN35 = Sizes(40, heads=16, kv_heads=2, head_dim=256, experts=256, hidden_dim=512, vocabulary=248320, is_hybrid=True)
_KEY_HEADS, _VALUE_HEADS, _STATE_DIM, _TAPS = 16, 32, 128, 4


def _attention(sizes: Sizes, finer: Type) -> Iterator[Tensor]:
    dim, queries, keys = sizes.dim, sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
    yield Tensor("attn_q_norm", Type.F32, (sizes.head_dim,))
    yield Tensor("attn_k_norm", Type.F32, (sizes.head_dim,))
    yield Tensor("attn_q", Type.Q4_K, (2 * queries if sizes.is_hybrid else queries, dim), dim**-0.5)
    yield Tensor("attn_k", Type.Q4_K, (keys, dim), dim**-0.5)
    yield Tensor("attn_v", finer, (keys, dim), dim**-0.5)
    yield Tensor("attn_output", Type.Q4_K, (dim, queries), 0.002)


def _delta_net(dim: int, finer: Type) -> Iterator[Tensor]:
    values = _VALUE_HEADS * _STATE_DIM
    channels = 2 * _KEY_HEADS * _STATE_DIM + values
    yield Tensor("attn_qkv", finer, (channels, dim), dim**-0.5)
    yield Tensor("attn_gate", Type.Q4_K, (values, dim), dim**-0.5)
    yield Tensor("ssm_alpha", Type.Q4_K, (_VALUE_HEADS, dim), dim**-0.5)
    yield Tensor("ssm_beta", Type.Q4_K, (_VALUE_HEADS, dim), dim**-0.5)
    yield Tensor("ssm_conv1d", Type.F32, (channels, _TAPS), 0.5)
    yield Tensor("ssm_a", Type.F32, (_VALUE_HEADS,), constant=-0.05, suffix="")
    yield Tensor("ssm_dt", Type.F32, (_VALUE_HEADS,), suffix=".bias")
    yield Tensor("ssm_norm", Type.F32, (_STATE_DIM,))
    yield Tensor("ssm_out", Type.Q4_K, (dim, values), 0.002)


def _mixture(sizes: Sizes, finer: Type) -> Iterator[Tensor]:
    dim, hidden_dim = sizes.dim, sizes.hidden_dim
    stacks: dict[str, tuple[int, ...]] = {"exps": (sizes.experts,)}
    yield Tensor("post_attention_norm" if sizes.is_hybrid else "ffn_norm", Type.F32, (dim,))
    yield Tensor("ffn_gate_inp", Type.F32, (sizes.experts, dim), dim**-0.5)
    if sizes.is_hybrid:
        stacks["shexp"] = ()
        yield Tensor("ffn_gate_inp_shexp", Type.F32, (dim,), dim**-0.5)
    for name, count in stacks.items():
        yield Tensor(f"ffn_gate_{name}", Type.Q4_K, (*count, hidden_dim, dim), dim**-0.5)
        yield Tensor(f"ffn_up_{name}", Type.Q4_K, (*count, hidden_dim, dim), dim**-0.5)
        yield Tensor(f"ffn_down_{name}", finer, (*count, dim, hidden_dim), 0.02)


def _tensors(sizes: Sizes) -> Iterator[Tensor]:
    layers, dim = sizes.layers, sizes.dim
    yield Tensor("token_embd", Type.Q4_K, (sizes.vocabulary, dim), 1.0)
    yield Tensor("output", Type.Q6_K, (sizes.vocabulary, dim), dim**-0.5)
    yield Tensor("output_norm", Type.F32, (dim,))
    for layer in range(layers):
        # Q4_K_M gives more bits to two matrices in the first and last eighth of the layers, and in every third between.
        has_more_bits = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        finer = Type.Q6_K if has_more_bits else Type.Q4_K
        mixer = _delta_net(dim, finer) if sizes.is_hybrid and (layer + 1) % 4 else _attention(sizes, finer)
        for tensor in (Tensor("attn_norm", Type.F32, (dim,)), *mixer, *_mixture(sizes, finer)):
            yield tensor._replace(name=f"blk.{layer}.{tensor.name}")


def _add_hybrid_keys(writer: gguf.GGUFWriter, sizes: Sizes) -> None:
    writer.add_expert_shared_feed_forward_length(sizes.hidden_dim)
    writer.add_rope_dimension_count(sizes.head_dim // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(_TAPS)
    writer.add_ssm_state_size(_STATE_DIM)
    writer.add_ssm_group_count(_KEY_HEADS)
    writer.add_ssm_time_step_rank(_VALUE_HEADS)
    writer.add_ssm_inner_size(_VALUE_HEADS * _STATE_DIM)


def write(path: Path, sizes: Sizes) -> None:
    writer = gguf.GGUFWriter(None, "qwen35moe" if sizes.is_hybrid else "qwen3moe")
    if sizes.is_hybrid:
        _add_hybrid_keys(writer, sizes)
    writer.add_block_count(sizes.layers)
    writer.add_context_length(40960)
    writer.add_embedding_length(sizes.dim)
    writer.add_feed_forward_length(6144)
    writer.add_expert_count(sizes.experts)
    writer.add_expert_used_count(sizes.top_k)
    writer.add_expert_feed_forward_length(sizes.hidden_dim)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_key_length(sizes.head_dim)
    writer.add_value_length(sizes.head_dim)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    write_random(writer, path, sizes.vocabulary, list(_tensors(sizes)))
