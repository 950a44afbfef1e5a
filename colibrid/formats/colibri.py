"""A GLM container that colibri, the C engine, converted.

A quantised matrix is flat bytes, with flat scales in `NAME.qs`. Neither its shape nor its encoding is stored: the shape
comes from the config, and the encoding from the two sizes.
"""

import functools
import math
import re
from collections.abc import Iterable
from pathlib import Path

from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import MAX_WIDTH, Config, count_in
from colibrid.formats.manifest import Tensor
from colibrid.formats.safetensors import Shard
from colibrid.formats.scales import FP8, block_counts
from colibrid.ipc.protocol import SCALES

FAMILY = "glm_moe_dsa"
FIRST_SHARD = "out-00000.safetensors"
_SCALES_SUFFIX = ".qs"
_DECLARATIONS_KEY = "colibri.fmt"
_GROUPS = (16, 32, 48, 64, 96, 128, 192, 256)
_LATTICE = "e8-iq3-lattice"
_DECLARED_FP8 = "fp8-e4m3-b128"
_SUPPORTED = ("int8-row", "int4-row", "int2-row", "int4-grouped", "int3-g64", _DECLARED_FP8)
_NUMBERED = re.compile(r"^model\.(layers\.\d+\.)?|(?<=\.experts\.)\d+\.|\.weight$")


def is_container(names: Iterable[str]) -> bool:
    return any(name.endswith(_SCALES_SUFFIX) for name in names)


def _shapes(config: Config, origin: Path) -> dict[str, tuple[int, int]]:
    def size(key: str) -> int:
        return count_in(config, key, MAX_WIDTH, origin)

    dim = size("hidden_size")
    heads = size("num_attention_heads")
    rotary = size("qk_rope_head_dim")
    plain, value, query_rank, rank = map(size, ("qk_nope_head_dim", "v_head_dim", "q_lora_rank", "kv_lora_rank"))
    index_heads, index_dim, width = map(size, ("index_n_heads", "index_head_dim", "moe_intermediate_size"))
    shapes = {
        "embed_tokens": (size("vocab_size"), dim),
        "lm_head": (size("vocab_size"), dim),
        "eh_proj": (dim, 2 * dim),
        "self_attn.q_a_proj": (query_rank, dim),
        "self_attn.q_b_proj": (heads * (plain + rotary), query_rank),
        "self_attn.kv_a_proj_with_mqa": (rank + rotary, dim),
        "self_attn.kv_b_proj": (heads * (plain + value), rank),
        "self_attn.o_proj": (dim, heads * value),
        "self_attn.indexer.wq_b": (index_heads * index_dim, query_rank),
        "self_attn.indexer.wk": (index_dim, dim),
        "self_attn.indexer.weights_proj": (index_heads, dim),
    }
    shared = width * count_in(config, "n_shared_experts", MAX_WIDTH, origin, least=0)
    for mlp, hidden in {"mlp": size("intermediate_size"), "mlp.experts": width, "mlp.shared_experts": shared}.items():
        shapes |= {
            f"{mlp}.gate_proj": (hidden, dim),
            f"{mlp}.up_proj": (hidden, dim),
            f"{mlp}.down_proj": (dim, hidden),
        }
    return shapes


@functools.lru_cache(1024)
def _infer(shape: tuple[int, int], nbytes: int, scales: int, declared: str | None) -> tuple[str, str] | None:
    """Work out an encoding from its sizes. Returns colibri's name for it and ours. Ties go by colibri's own order."""
    rows, columns = shape

    def count(columns_in_one: int) -> int:
        return rows * -(-columns // columns_in_one)

    if (nbytes, scales) == (98 * count(256), 1):
        return _LATTICE, ""
    is_blocks = scales == math.prod(block_counts(shape))
    if nbytes == count(1):
        if is_blocks and (scales != rows or declared == _DECLARED_FP8):
            return _DECLARED_FP8, FP8
        return ("int8-row", "int8-row-v1") if scales == rows else None
    if nbytes == count(2):
        grouped = (
            ("int4-grouped", f"int4-g{each}-v1") for each in _GROUPS if each <= columns and scales == count(each)
        )
        return ("int4-row", "int4-row-v1") if scales == rows else next(grouped, None)
    if nbytes == count(4):
        return ("int2-row", "int2-row-v1") if scales == rows else None
    return ("int3-g64", "int3-g64-v1") if (nbytes, scales) == (24 * count(64), count(64)) else None


def pair_scales(tensors: dict[str, Tensor], shards: dict[str, Shard], config: Config, folder: Path) -> None:
    """Give each quantised matrix its shape and encoding."""
    if config["model_type"] != FAMILY:
        raise ColibriError(
            f"{folder} is a colibri container of {config['model_type']}. Only {FAMILY} ones are supported"
        )
    shapes = _shapes(config, folder / "config.json")
    declarations = dict[str, str]()
    for file, shard in shards.items():
        declarations |= parse_json(
            shard.metadata.get(_DECLARATIONS_KEY, "{}"), dict[str, str], f"{_DECLARATIONS_KEY} in {folder / file}"
        )
    for name in [name for name in tensors if name + _SCALES_SUFFIX in tensors or name in declarations]:
        codes = tensors[name]
        scales = tensors.pop(name + _SCALES_SUFFIX, None)
        declared = declarations.get(name)
        shape = shapes.get(_NUMBERED.sub("", name))
        is_usable = shape and scales and scales.encoding == "f32"
        found = _infer(shape, codes.nbytes, scales.nbytes // 4, declared) if is_usable and scales else None
        unknown = [each for each in (declared, found and found[0]) if each and each not in _SUPPORTED]
        if unknown:
            raise ColibriError(
                f"{name} in {folder / codes.file} is encoded as {unknown[0][:100]}, which is not supported. "
                f"Supported: {', '.join(_SUPPORTED)}"
            )
        if not (shape and scales and found) or declared not in (None, found[0]):
            claim = f", nor its declared {declared}" if declared else ""
            raise ColibriError(
                f"{name} in {folder / codes.file} has {codes.nbytes} bytes and {scales.nbytes // 4 if scales else 0} "
                f"scales, which fit no encoding of the {shape or 'shapes'} that config.json calls for{claim}"
            )
        tensors[name] = Tensor(found[1], shape, codes.file, codes.offset, codes.nbytes)
        tensors[name + SCALES] = scales
