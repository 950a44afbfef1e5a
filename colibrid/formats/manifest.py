"""What the daemon knows of a model: which bytes of which files hold each tensor."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Self

from msgspec import Struct, structs

from colibrid.common.errors import ColibriError
from colibrid.common.hashing import checksum
from colibrid.formats.sentence_transformers import MODULES, POOLING, SETTINGS, TRANSFORMER
from colibrid.formats.state_layout import StateLayout
from colibrid.formats.tiktoken import TIKTOKEN_FILE
from colibrid.ipc.protocol import matrix_names

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
VOCABULARIES = ("tokenizer.json", TIKTOKEN_FILE)  # A tokenizer needs either.
# The text files that a client needs beside the weights. `pull` copies them.
DOCUMENTS = (
    "config.json",
    "generation_config.json",
    *VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
    *(MODULES, POOLING, TRANSFORMER, SETTINGS),
)
NESTED_DOCUMENTS = (TOOL_TEMPLATE, POOLING)
UNFINISHED_FOLDER = ".colibrid-partial"  # where `pull` works
EXPERT_MATRICES = ("gate", "up", "down")
FLOATS = ("f32", "f16", "bf16")
ANY_TIME = -1  # in the stamp of a file that we write to while it is in use


class FileStamp(Struct, frozen=True, array_like=True):
    """Tells whether a file is still the one that was indexed, without reading it."""

    device: int
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, stat: os.stat_result) -> Self:
        return cls(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns)

    def matches(self, stat: os.stat_result) -> bool:
        is_same_file = (self.device, self.inode, self.size) == (stat.st_dev, stat.st_ino, stat.st_size)
        return is_same_file and self.modified_ns in (stat.st_mtime_ns, ANY_TIME)


def lasting(stamp: FileStamp, path: Path) -> FileStamp:
    """A stamp that survives a reboot. A device's number can change then, but most file systems' ids don't."""
    with suppress(OSError):
        return structs.replace(stamp, device=os.statvfs(path).f_fsid or stamp.device)
    return stamp


class HeaderChecksum(Struct, frozen=True, array_like=True):
    """The checksum of a file's first bytes. It catches bit rot, which leaves the file's stamp unchanged."""

    nbytes: int
    value: int

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(len(data), checksum(data))


class Tensor(Struct, frozen=True, array_like=True, gc=False):
    encoding: str
    shape: tuple[int, ...]
    file: str  # within the model's folder, or the absolute path of its added indexer
    offset: int
    nbytes: int


class Expert(Struct, array_like=True):
    layer: int
    index: int
    matrices: dict[str, Tensor]
    # If it is compressed, each block's stored size as a uint32. Its matrices' offsets are then as if it were not.
    frames: bytes = b""


class Manifest(Struct):
    folder: str
    identity: str  # the same for two paths to the same weights, which then share one cache
    family: str
    quant: str
    top_k: int  # experts that a token chooses in each layer
    stamps: dict[str, FileStamp]  # of every file that the manifest was read from
    dense: dict[str, Tensor]
    experts: list[Expert]  # by layer, then index. A dense model has none
    checksums: bytes = b""  # a uint64 for each block, if it is converted
    mtp_layer: int | None = None  # the layer after the last, which only drafts
    warnings: list[str] = []
    first_file: str = ""  # of a GGUF model, which may share its folder with anything
    reader_version: int = 0
    headers: dict[str, HeaderChecksum] = {}  # of all the bytes that the manifest was read from, by file
    indexer: str = ""  # the file that `add --indexer` wrote
    indexer_checksums: list[int] = []
    heads_beside: dict[str, FileStamp] = {}  # every mtp-*.gguf that lay beside a GGUF, whether it is used or not
    state: StateLayout = StateLayout()
    tables: dict[str, list[Tensor]] = {}  # matrices that stay on disk, each in parts of whole rows

    @property
    def own_identity(self) -> str:
        """The identity of the model's own files, without an added indexer."""
        return self.identity.partition("+")[0] if self.indexer else self.identity

    @property
    def path(self) -> Path:
        """The model's folder, or a GGUF model's first file."""
        return Path(self.folder, self.first_file)

    @property
    def layers(self) -> list[int]:
        """The layers that have experts."""
        if not self.experts:
            return []
        each = self.experts[-1].index + 1
        return [expert.layer for expert in self.experts[::each]]

    @property
    def main_layers(self) -> list[int]:
        """The layers whose experts every token needs: all but the MTP layer."""
        return [layer for layer in self.layers if layer != self.mtp_layer]

    @property
    def main_encoding(self) -> str:
        """The commonest encoding among the experts' matrices, or those of a dense model's MLPs."""
        matrices = [expert.matrices[name] for expert in self.experts for name in matrix_names(expert.matrices)]
        [(encoding, _)] = Counter(x.encoding for x in matrices or mlp_matrices(self.dense, self.path)).most_common(1)
        return encoding

    def kv_token_bytes(self, is_quantised: bool | None = None, only_windowed: bool = False) -> int:
        """The size of a token's KV state, before the client pads it."""
        listed = self.state.layers[: -1 if self.mtp_layer is None else None]
        values = sum(each.windowed + (0 if only_windowed else each.kept) for each in listed)
        is_exact = self.quant in FLOATS if is_quantised is None else not is_quantised
        return (values if listed else self._projected_values(only_windowed)) * (4 if is_exact else 2)

    def _projected_values(self, only_windowed: bool) -> int:
        """In most families, a token's KV state follows from the projections' outputs."""
        # `k_proj` counts twice, for keys and for values.
        cached = {"attn.k_proj.weight": 2, ".kv_a_proj_with_mqa.weight": 1, ".indexer.wk.weight": 1}
        cached |= {".indexer.k_layernorm.weight": 1}
        layers = tuple(f"model.layers.{layer}." for layer in self.state.windowed_layers) if only_windowed else ""
        if self.state.has_one_layer and not only_windowed:
            layers = "model.layers.0."
        values = 0
        for name, tensor in self.dense.items():
            for suffix, copies in cached.items():
                if name.startswith(layers) and name.endswith(suffix) and tensor.shape:
                    values += copies * tensor.shape[0]
        return values

    def has_same_stamps(self) -> bool:
        return are_current(Path(self.folder), self.stamps)

    def has_same_headers(self) -> bool:
        for name, header in self.headers.items():
            with Path(self.folder, name).open("rb") as file:
                if HeaderChecksum.of(file.read(header.nbytes)) != header:
                    return False
        return True


def mlp_matrices(dense: dict[str, Tensor], origin: Path) -> list[Tensor]:
    """A dense model is known by the encoding of these, as an MoE model is by its experts'."""
    matrices = [tensor for name, tensor in dense.items() if ".mlp." in name and name.endswith("_proj.weight")]
    if not matrices:
        raise ColibriError(f"{origin} has no feed-forward weights, so it is not a whole model")
    return matrices


def require_plain_names(names: list[str], origin: Path) -> list[str]:
    for name in names:
        if name in ("", ".", "..") or "/" in name or "\0" in name:
            raise ColibriError(f"{origin} names {name!r}, which is not a file in its own folder")
    return names


def require_own_files(names: list[str], origin: Path) -> None:
    """Of all that we write for a model, only these documents lie in subfolders."""
    require_plain_names([name for name in names if name not in NESTED_DOCUMENTS], origin)


def are_current(folder: Path, stamps: dict[str, FileStamp]) -> bool:
    try:
        return all(stamp.matches((folder / name).stat()) for name, stamp in stamps.items())
    except OSError:
        return False
