"""Finding a checkpoint's experts among its tensors."""

from collections.abc import Callable
from pathlib import Path

from colibrid.common.errors import ColibriError
from colibrid.formats.expert_layout import ExpertLayout
from colibrid.formats.families import FAMILIES
from colibrid.formats.manifest import EXPERT_MATRICES, Expert, Tensor
from colibrid.ipc.protocol import SCALE_SUFFIXES


class MissingExpertError(ColibriError):
    pass


def split_stack(tensor: Tensor, parts: int) -> list[Tensor]:
    """Cut a stack of matrices into equal runs of rows."""
    stacked, rows, columns = tensor.shape
    nbytes = tensor.nbytes // parts
    shape = (stacked * rows // parts, columns)
    return [Tensor(tensor.encoding, shape, tensor.file, tensor.offset + part * nbytes, nbytes) for part in range(parts)]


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

    def unstack(name: str, per_expert: int) -> list[Tensor]:
        count = len(layout.experts)
        expected = f"config.json says {count} experts"
        stack = take(name, lambda shape: len(shape) == 3 and shape[0] == count and not shape[1] % per_expert, expected)
        return split_stack(stack, count * per_expert)

    def single(pattern: str, index: int) -> Expert:
        matrices = {}
        for ours, theirs in zip(EXPERT_MATRICES, family.matrix_names, strict=True):
            name = pattern.format(layer=layer, index=index, matrix=theirs)
            matrices[ours] = take(name, lambda shape: len(shape) == 2, "it should be a matrix")
            matrices |= {ours + each: tensors.pop(name + each) for each in SCALE_SUFFIXES if name + each in tensors}
        return Expert(layer, index, matrices)

    if family.single and family.gate_up.format(layer=layer) not in tensors:
        return [single(family.single, index) for index in layout.experts]
    gate_up = unstack(family.gate_up.format(layer=layer), 2)
    down = unstack(family.down.format(layer=layer), 1)
    return [
        Expert(layer, index, {"gate": gate_up[2 * index], "up": gate_up[2 * index + 1], "down": down[index]})
        for index in layout.experts
    ]
