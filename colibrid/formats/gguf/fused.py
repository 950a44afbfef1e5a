"""A fused `attn_qkv` is the rows of queries, keys and values in that order. So each of the three is a range of it."""

import re

from colibrid.common.errors import ColibriError
from colibrid.formats.gguf.header import Header, TensorInfo

_FUSED = re.compile(r"(blk\.\d{1,9})\.attn_qkv\.(weight|bias)", re.ASCII)


def _split(
    header: Header, block: str, kind: str, entries: dict[str, TensorInfo], has_gates: bool
) -> dict[str, TensorInfo]:
    """The output matrix has a column for each row of queries, whatever the family. Keys and values share the rest."""
    name = f"{block}.attn_qkv.{kind}"
    fused = header.tensor(name)
    output = entries.get(f"{block}.attn_output.weight")
    if not output or not output.shape:
        raise ColibriError(f"{header.path} has no {block}.attn_output.weight. Download or copy the model again")
    rows, *columns = fused.shape
    queries = output.shape[-1] * (2 if has_gates else 1)
    keys, odd = divmod(rows - queries, 2)
    has_whole_rows = len(columns) == (kind == "weight") and not fused.nbytes % rows
    if keys < 1 or odd or not has_whole_rows:
        raise ColibriError(
            f"{name} in {header.path} has the shape {fused.shape}, which is not {queries} rows of queries and then "
            "keys and values of one size. Download or copy the model again"
        )
    parts = {}
    for letter, first, count in (("q", 0, queries), ("k", queries, keys), ("v", queries + keys, keys)):
        part = f"{block}.attn_{letter}.{kind}"
        if part in entries:
            raise ColibriError(f"{header.path} has both {name} and {part}. Download or copy the model again")
        offset = fused.offset + first * (fused.nbytes // rows)
        parts[part] = header.entries[name]._replace(shape=(count, *columns), offset=offset)
    return parts


def unfused(headers: list[Header], has_gates: bool) -> list[Header]:
    """The same files, listed as if each `attn_qkv` were three tensors. A DeltaNet has its own, which stays."""
    everything = {name: entry for header in headers for name, entry in header.entries.items()}

    def entries_of(header: Header) -> dict[str, TensorInfo]:
        entries: dict[str, TensorInfo] = {}
        for name, entry in header.entries.items():
            match = _FUSED.fullmatch(name)
            if match and f"{match[1]}.ssm_out.weight" not in everything:
                entries |= _split(header, match[1], match[2], everything, has_gates)
            else:
                entries[name] = entry
        return entries

    return [header._replace(entries=entries_of(header)) for header in headers]
