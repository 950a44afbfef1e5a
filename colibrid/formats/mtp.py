"""The layers after a model's last. The first of them may be a multi-token prediction (MTP) head, for drafts."""

import re
from collections.abc import Callable, Container
from pathlib import Path

from colibrid.formats.expert_layout import ExpertLayout
from colibrid.formats.experts import MissingExpertError
from colibrid.formats.families import FAMILIES
from colibrid.formats.manifest import Expert, Manifest, Tensor

_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
_COPIES = re.compile(r"\.(embed_tokens|shared_head\.head)\.")


def has_head(tensors: Container[str], layer: int) -> bool:
    """A head begins by projecting a token's embedding, with the hidden state or apart from it."""
    return any(f"model.layers.{layer}.{name}.weight" in tensors for name in ("eh_proj", "e_proj"))


def take_extra_layers(tensors: dict[str, Tensor], layout: ExpertLayout) -> dict[str, Tensor]:
    """Remove all layers after the last. Return the MTP layer's tensors, less its copies of embeddings and head."""
    extra = {name: int(match[1]) for name in tensors if (match := _LAYER.match(name)) and int(match[1]) >= layout.depth}
    taken = {name: tensors.pop(name) for name in extra}
    return {
        name: tensor
        for name, tensor in taken.items()
        if extra[name] == layout.depth and FAMILIES[layout.family].has_mtp and not _COPIES.search(name)
    }


def add_mtp(
    manifest: Manifest,
    tensors: dict[str, Tensor],
    layout: ExpertLayout,
    take: Callable[[dict[str, Tensor], ExpertLayout, int, Path], list[Expert]],
) -> None:
    """Add the MTP layer to a manifest. The model can run without it, so an incomplete one is only a warning."""
    if f"model.layers.{layout.depth}.main_proj.weight" in tensors:
        manifest.warnings.append("its drafter is DSpark, which is not supported, so it will draft by look-up only")
        return
    try:
        experts = take(tensors, layout, layout.depth, Path(manifest.folder)) if layout.experts else []
    except MissingExpertError:
        experts = []
    if len(experts) != len(layout.experts) or not has_head(tensors, layout.depth):
        manifest.warnings.append(f"its MTP head, layer {layout.depth}, is incomplete, so it will not draft tokens")
        return
    manifest.dense |= tensors
    manifest.experts += experts
    manifest.mtp_layer = layout.depth
    matrices = [*tensors.values(), *(matrix for expert in experts for matrix in expert.matrices.values())]
    if coarse := min({each.encoding[:4] for each in matrices} & {"int2", "int3", "int4"}, default=None):
        manifest.warnings.append(
            f"its MTP head is stored at {coarse}, and such a head's drafts are seldom right. Answers are not "
            "affected. For faster ones, get a container with an int8 head"
        )
