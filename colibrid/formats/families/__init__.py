"""One file of facts for each family, named after its `model_type`. The client has the maths.

Each defines `FAMILY`: what checkpoints and GGUFs call its tensors, and what its configs may say.
"""

from colibrid.common.discovery import modules_in
from colibrid.formats.families.common.family import Architecture, Family

FAMILIES: dict[str, Family] = {name: module.FAMILY for name, module in modules_in(__name__).items()}


def gguf_architecture(family: str) -> Architecture:
    """How llama.cpp writes a family. Of a multimodal one, it writes the text model."""
    architecture = FAMILIES[family].gguf or FAMILIES[FAMILIES[family].gguf_family or f"{family}_text"].gguf
    assert architecture
    return architecture
