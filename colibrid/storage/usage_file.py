"""`.coli_usage`, where colibri (the C engine) counts how often it has chosen each expert."""

import itertools
import re
from pathlib import Path

import numpy as np

from colibrid.common.documents import read_text
from colibrid.common.errors import ColibriError
from colibrid.formats.manifest import Manifest
from colibrid.policy.heat import History

USAGE_FILE = ".coli_usage"
# A line is LAYER EXPERT COUNT. Two negative layers make the header, which older files lack.
_SHAPE_LINE = -1
_VERSION_LINE = -2
_NUMBER = re.compile(r"[-+]?\d{1,10}", re.ASCII)


def engine_id(family: str) -> int:
    """32-bit FNV-1a."""
    value = 0x811C9DC5
    for byte in family.encode():
        value = (value ^ byte) * 0x01000193 % 2**32
    return value


def read_usage(manifest: Manifest) -> History | None:
    path = Path(manifest.folder, USAGE_FILE)
    if not manifest.experts or not path.exists():
        return None
    text = read_text(path)
    rows = {layer: row for row, layer in enumerate(manifest.layers)}
    counts = np.zeros((len(rows), len(manifest.experts) // len(rows)))
    shape = (max(manifest.main_layers) + 1, counts.shape[1])
    words = (match[0] for match in re.finditer(r"\S+", text))
    numbers = map(int, itertools.takewhile(_NUMBER.fullmatch, words))
    for layer, expert, count in zip(numbers, numbers, numbers, strict=False):
        if layer == _SHAPE_LINE and (expert, count) != shape:
            raise ColibriError(f"{path} is for {expert} layers of {count} experts, not {shape[0]} of {shape[1]}")
        if layer == _VERSION_LINE and expert > 1:
            raise ColibriError(f"{path} has format {expert}, and this colibrid reads 1")
        if layer == _VERSION_LINE and count != engine_id(manifest.family):
            raise ColibriError(f"{path} was written for another family of models")
        if layer in rows and 0 <= expert < shape[1] and count > 0:
            counts[rows[layer], expert] += count
    if not counts.any():
        if text.strip() and not _NUMBER.match(text.lstrip()):
            raise ColibriError(f"{path} is not a list of layers, experts and counts")
        return None
    # No token chooses an expert twice, so a layer has seen at least as many tokens as its largest count.
    tokens = np.maximum(counts.sum(axis=1) / manifest.top_k, counts.max(axis=1)).max()
    return History((counts / tokens).ravel(), float(tokens))
