"""Finding a checkpoint's experts among its tensors."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from colibrid.common.errors import ColibriError
from colibrid.formats.expert_layout import ExpertLayout
from colibrid.formats.families import FAMILIES
from colibrid.formats.manifest import EXPERT_MATRICES, FLOATS, Expert, Tensor
from colibrid.ipc.protocol import DENOMINATOR, GATE_UP, SCALE_SUFFIXES, SCALES, TENSOR_SCALE


class MissingExpertError(ColibriError):
    pass


def split_stack(tensor: Tensor, parts: int) -> list[Tensor]:
    """Cut a stack of matrices into equal runs of rows."""
    stacked, rows, columns = tensor.shape
    nbytes = tensor.nbytes // parts
    shape = (stacked * rows // parts, columns)
    return [Tensor(tensor.encoding, shape, tensor.file, tensor.offset + part * nbytes, nbytes) for part in range(parts)]


def scale_of_expert(scales: Tensor, index: int) -> Tensor:
    """From float32 values: one for each expert, or one that all share."""
    return Tensor("f32", (1,), scales.file, scales.offset + (4 * index if scales.nbytes > 4 else 0), 4)


def take_experts(tensors: dict[str, Tensor], layout: ExpertLayout, layer: int, folder: Path) -> list[Expert]:
    """Remove one layer's experts from `tensors`, and return them."""
    family = FAMILIES[layout.family]

    def take(name: str, is_shaped: Callable[[tuple[int, ...]], bool], expected: str) -> Tensor:
        if name not in tensors:
            raise MissingExpertError(
                f"no shard in {folder} holds {name}, which config.json calls for. Download or copy the model again"
            )
        tensor = tensors.pop(name)
        if not (tensor.nbytes and is_shaped(tensor.shape)):
            raise ColibriError(f"{name} in {folder / tensor.file} has the shape {tensor.shape}; {expected}")
        return tensor

    def unstack(name: str, parts: tuple[str, ...]) -> list[dict[str, Tensor]]:
        """Each expert's matrices, which follow one another in its part of the stack, and any scales."""
        count = len(layout.experts)
        expected = f"config.json says {count} experts"
        stack = take(name, lambda shape: len(shape) == 3 and shape[0] == count and not shape[1] % len(parts), expected)
        if family.has_transposed_experts and stack.encoding in FLOATS:
            _, columns, rows = stack.shape
            stack = replace(stack, encoding=f"{stack.encoding}-transposed-v1", shape=(count, rows, columns))
        stacks = {"": stack} | ({SCALES: tensors.pop(name + SCALES)} if name + SCALES in tensors else {})
        experts: list[dict[str, Tensor]] = [{} for _ in range(count)]
        for suffix, whole in stacks.items():
            for number, matrix in enumerate(split_stack(whole, count * len(parts))):
                index, part = divmod(number, len(parts))
                experts[index][parts[part] + suffix] = matrix
        for suffix in (TENSOR_SCALE, DENOMINATOR):
            if numbers := tensors.pop(name + suffix, None):
                for index, matrices in enumerate(experts):
                    matrices |= {part + suffix: scale_of_expert(numbers, index) for part in parts}
        return experts

    def single(pattern: str, index: int) -> Expert:
        matrices = {}
        for ours, theirs in zip(EXPERT_MATRICES, family.matrix_names, strict=True):
            name = pattern.format(layer=layer, index=index, matrix=theirs)
            matrices[ours] = take(name, lambda shape: len(shape) == 2, "it should be a matrix")
            matrices |= {ours + each: tensors.pop(name + each) for each in SCALE_SUFFIXES if name + each in tensors}
        return Expert(layer, index, matrices)

    if family.single and family.gate_up.format(layer=layer) not in tensors:
        return [single(family.single, index) for index in layout.experts]
    first_parts = (GATE_UP,) if family.has_interleaved_experts else ("gate", "up")
    gate_up = unstack(family.gate_up.format(layer=layer), first_parts)
    down = unstack(family.down.format(layer=layer), ("down",))
    return [Expert(layer, index, gate_up[index] | down[index]) for index in layout.experts]
