"""What the converted folder will hold, worked out from headers alone."""

from typing import NamedTuple

import msgspec

from colibri_kernels.quant.encodings import ENCODINGS
from colibrid.common.errors import ColibriError
from colibrid.common.sizes import round_up
from colibrid.convert.presets import (
    FLOAT32,
    KEPT_AS,
    MTP_PRESET,
    Preset,
    dense_encoding,
    expert_encoding,
    table_encoding,
)
from colibrid.formats.converted import METADATA_KEY, Quantised, expert_tensor_name
from colibrid.formats.families import FAMILIES
from colibrid.formats.manifest import EXPERT_MATRICES, FLOATS, Expert, Manifest, Tensor
from colibrid.formats.packs import layer_file
from colibrid.formats.safetensors import Entry, encode_header
from colibrid.formats.scales import PACKED_INT4
from colibrid.formats.tables import part_name
from colibrid.ipc.protocol import GATE_UP, INTEGERS, PAGE_BYTES, SCALE_SUFFIXES, matrix_names


class PlannedTensor(NamedTuple):
    name: str
    source: Tensor
    scales: list[Tensor]  # those of an FP8 or FP4 source, and then any tensor scale and its denominator
    encoding: str
    expert: tuple[int, int, str] | None = None  # its layer, its expert's index, and which matrix it is
    padding: int = 0
    first_row: int = 0  # It takes every `row_step`th row of the source, from this one on.
    row_step: int = 1
    is_copied: bool = False  # byte for byte

    @property
    def shape(self) -> tuple[int, ...]:
        if self.row_step == 1:
            return self.source.shape
        return (self.source.shape[0] // self.row_step, *self.source.shape[1:])

    @property
    def is_repacked(self) -> bool:
        return KEPT_AS.get(self.source.encoding) == self.encoding

    @property
    def source_bytes(self) -> int:
        return self.source.nbytes // self.row_step

    @property
    def nbytes(self) -> int:
        return self.source.nbytes if self.is_copied else ENCODINGS[self.encoding].nbytes(self.shape)


class ShardPlan(NamedTuple):
    file: str
    header: bytes
    contents: list[PlannedTensor]

    @property
    def nbytes(self) -> int:
        return len(self.header) + sum(planned.nbytes + planned.padding for planned in self.contents)


class Task(NamedTuple):
    planned: PlannedTensor
    file: str  # in the converted folder
    offset: int


class Step(NamedTuple):
    """What can be converted once one more of the source's shards is there."""

    file: str
    tasks: list[Task]
    present: list[str]  # this shard, and earlier ones that hold a matrix whose scales come later, or the reverse

    @property
    def source_bytes(self) -> int:
        return sum(task.planned.source_bytes for task in self.tasks)


def _shard(file: str, contents: list[PlannedTensor]) -> ShardPlan:
    entries = {}
    quantised = {}
    start = 0
    for planned in contents:
        end = start + planned.nbytes + planned.padding
        if planned.encoding in (FLOAT32, *INTEGERS):
            entries[planned.name] = Entry(planned.encoding.upper(), planned.shape, (start, end))
        else:
            rows, columns = planned.shape
            entries[planned.name] = Entry("U8", (end - start,), (start, end))
            quantised[planned.name] = Quantised(planned.encoding, (rows, columns), planned.nbytes)
        start = end
    return ShardPlan(
        file, encode_header(entries, {METADATA_KEY: msgspec.json.encode(quantised).decode()}, PAGE_BYTES), contents
    )


class Shards(NamedTuple):
    dense: ShardPlan
    layers: list[ShardPlan]  # of experts, each a run of whole pages
    tables: list[ShardPlan]  # at most one

    @property
    def all(self) -> list[ShardPlan]:
        return [self.dense, *self.layers, *self.tables]


def _plan_tables(source: Manifest) -> list[ShardPlan]:
    contents = []
    for name, parts in source.tables.items():
        encoding = table_encoding(parts[0].encoding, parts[0].shape[1])
        for number, part in enumerate(parts):
            contents.append(
                PlannedTensor(part_name(name, number), part, [], encoding, is_copied=encoding == part.encoding)
            )
    return [_shard("tables.safetensors", contents)] if contents else []


def plan_shards(source: Manifest, preset: Preset) -> Shards:
    router_suffix = FAMILIES[source.family].router_suffix
    mtp_prefix = f"model.layers.{source.mtp_layer}."
    has_4_bit_experts = any(x.encoding in KEPT_AS for expert in source.experts for x in expert.matrices.values())

    def plan_tensor(name: str, tensors: dict[str, Tensor], key: str, encoding: str) -> PlannedTensor:
        stored_as = tensors[key].encoding
        if source.first_file or (stored_as.startswith("int") and stored_as != PACKED_INT4):
            kind = "GGUF" if source.first_file else "colibri container"
            raise ColibriError(
                f"{source.path} is a {kind}, and quantising it again would only lose more. "
                "`colibrid add` serves it as it is"
            )
        scales = [tensors[key + suffix] for suffix in SCALE_SUFFIXES if key + suffix in tensors]
        return PlannedTensor(name, tensors[key], scales, encoding)

    def plan_dense(name: str, tensor: Tensor) -> PlannedTensor:
        if tensor.encoding in INTEGERS:
            return PlannedTensor(name, tensor, [], tensor.encoding, is_copied=True)
        chosen = MTP_PRESET if name.startswith(mtp_prefix) else preset
        encoding = dense_encoding(chosen, name, tensor.shape, router_suffix)
        if encoding in FLOATS and encoding != FLOAT32:  # 16 bits hold only the values that came in them
            is_same = encoding == tensor.encoding
            return plan_tensor(name, source.dense, name, encoding if is_same else FLOAT32)._replace(is_copied=is_same)
        return plan_tensor(name, source.dense, name, encoding)

    def plan_expert(expert: Expert, matrix: str) -> PlannedTensor:
        place = (expert.layer, expert.index, matrix)
        stored_as = matrix_names(expert.matrices)[EXPERT_MATRICES.index(matrix)]
        is_mtp = expert.layer == source.mtp_layer
        encoding = expert_encoding(preset, matrix, expert.matrices[stored_as], is_mtp, has_4_bit_experts)
        planned = plan_tensor(expert_tensor_name(*place), expert.matrices, stored_as, encoding)._replace(expert=place)
        return planned._replace(first_row=int(matrix == "up"), row_step=2) if stored_as == GATE_UP else planned

    dense = [plan_dense(name, tensor) for name, tensor in source.dense.items() if not name.endswith(SCALE_SUFFIXES)]
    # Tiles are whole cache lines, so with the floats last every tile stays aligned.
    dense.sort(key=lambda planned: (planned.encoding in (FLOAT32, *INTEGERS), -len(planned.shape), planned.name))
    layers: dict[int, list[PlannedTensor]] = {}
    for expert in source.experts:
        contents = [plan_expert(expert, matrix) for matrix in EXPERT_MATRICES]
        nbytes = sum(planned.nbytes for planned in contents)
        contents[-1] = contents[-1]._replace(padding=round_up(nbytes, PAGE_BYTES) - nbytes)
        layers.setdefault(expert.layer, []).extend(contents)
    experts = [_shard(layer_file(layer), contents) for layer, contents in layers.items()]
    return Shards(_shard("dense.safetensors", dense), experts, _plan_tables(source))


def plan_steps(shards: list[ShardPlan]) -> list[Step]:
    """The source's shards are taken in the order of their names."""
    tasks: dict[str, list[Task]] = {}
    last_uses: dict[str, str] = {}
    for shard in shards:
        offset = len(shard.header)
        for planned in shard.contents:
            files = [tensor.file for tensor in (planned.source, *planned.scales)]
            tasks.setdefault(max(files), []).append(Task(planned, shard.file, offset))
            last_uses |= {file: max(*files, last_uses.get(file, "")) for file in files}
            offset += planned.nbytes + planned.padding
    files = sorted(last_uses)
    return [Step(now, tasks.get(now, []), [file for file in files if file <= now <= last_uses[file]]) for now in files]
