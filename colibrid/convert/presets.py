"""Which encoding each tensor gets."""

from typing import NamedTuple

from colibrid.formats.manifest import FLOATS, Manifest, Tensor

INT3 = "int3-tile-v1"
INT4 = "int4-tile-v1"
INT8 = "int8-tile-v1"
FLOAT32 = "f32"
INT8_ROWS = "gguf-q8_0-v1"  # for tables, which are read by the row
_INT8_ROWS_BLOCK = 32
MXFP4 = "gguf-mxfp4-v1"
NVFP4 = "gguf-nvfp4-scaled-v1"
NVFP4_BLOCK = 64  # columns. A checkpoint's rows need only be a multiple of 32
# These sources are no larger than int4 already, and rounding them again would only lose. So in place of int4 they are
# repacked, into an encoding that holds the same values and has its scales among its codes.
KEPT_AS = {"mxfp4-v1": MXFP4, "nvfp4-ratio-v1": NVFP4, "int4-g32-bf16-v1": INT4}


class Preset(NamedTuple):
    gate_and_up: str  # of experts
    down: str
    layers: str  # attention, dense feed-forward layers and shared experts
    summary: str
    dense_summary: str  # for a model with no experts


PRESETS = {
    "int3-experts": Preset(
        INT3,
        INT4,
        INT8,
        "experts at int3, but their down matrices at int4; attention, embeddings and head at int8",
        "it has no experts, so every matrix at int8",
    ),
    "int4-experts": Preset(
        INT4,
        INT4,
        INT8,
        "experts at int4; attention, embeddings and head at int8",
        "it has no experts, so every matrix at int8",
    ),
    "int4": Preset(
        INT4,
        INT4,
        INT4,
        "experts and attention at int4; embeddings and head at int8",
        "attention and MLPs at int4; embeddings and head at int8",
    ),
    "int8": Preset(INT8, INT8, INT8, "experts, attention, embeddings and head at int8", "every matrix at int8"),
}
DEFAULT_PRESET = "int4-experts"
MTP_PRESET = PRESETS["int8"]  # at 4 bits, its drafts are almost never right
# The default for a model that embeds or reranks, which is named after its weights' own type.
_UNQUANTISED = {name: Preset(name, name, name, "", "its matrices keep their values") for name in FLOATS}

_VOCABULARY_SUFFIXES = ("embed_tokens.weight", "lm_head.weight")
# Each has a row for a head, or one in all, so keeping them exact costs next to nothing.
_GATE_SUFFIXES = (
    "in_proj_a.weight",
    "in_proj_b.weight",
    "in_proj_ba.weight",
    "shared_expert_gate.weight",
    "inject_weight.weight",
    "self_attn.b_proj.weight",
    "sink_proj.weight",
    "weight_proj.weight",
)
_ENCODER_SUFFIXES = ("_embeddings.weight", "pooler.dense.weight", "classifier.weight")  # likewise small
# These choose the positions to attend to, or all else passes through them. They are small beside attention.
_SENSITIVE_PARTS = (".indexer.", ".compressor.", "hyper_connection", ".controllers.", "self_attn.f_", "self_attn.g_")


def default_quant(checkpoint: Manifest, documents: dict[str, str]) -> str:
    """Embeddings are stored and compared with those of other programs, so they are rounded only on request."""
    from colibrid.formats.tasks import task_of  # only now, since every command imports the presets

    if task_of(documents) == "generation":
        return DEFAULT_PRESET
    return checkpoint.quant if checkpoint.quant in FLOATS else FLOAT32


def is_default(quant: str) -> bool:
    """Whether a pull with no --quant may have given this."""
    return quant == DEFAULT_PRESET or quant in _UNQUANTISED


def preset_named(quant: str) -> Preset:
    return _UNQUANTISED.get(quant) or PRESETS[quant]


def _kept_as(source: Tensor) -> str | None:
    kept = KEPT_AS.get(source.encoding)
    return None if kept == NVFP4 and source.shape[1] % NVFP4_BLOCK else kept


def expert_encoding(preset: Preset, matrix: str, source: Tensor, is_mtp: bool, has_4_bit_experts: bool) -> str:
    """Makers who quantised their experts to 4 bits, and left some finer, found that those need it."""
    if is_mtp:
        return _kept_as(source) or INT8
    if has_4_bit_experts and source.encoding not in KEPT_AS and preset.gate_and_up == INT4:
        return INT8
    encoding = preset.down if matrix == "down" else preset.gate_and_up
    return (_kept_as(source) or INT4) if encoding == INT4 else encoding


def dense_encoding(preset: Preset, name: str, shape: tuple[int, ...], router_suffix: str) -> str:
    """Norms, biases and routers stay exact: they are small, and a rounded router would choose other experts.

    So does a parameter that is no linear layer's weight, such as a table of positions.
    """
    is_linear = len(shape) == 2 and name.endswith(".weight")
    if not is_linear or name.endswith((router_suffix, *_GATE_SUFFIXES, *_ENCODER_SUFFIXES)):
        return FLOAT32
    if preset.layers in FLOATS:
        return preset.layers
    is_sensitive = name.endswith(_VOCABULARY_SUFFIXES) or any(part in name for part in _SENSITIVE_PARTS)
    return INT8 if is_sensitive else preset.layers


def table_encoding(source_encoding: str, columns: int) -> str:
    """A table takes no memory, so it gets 8 bits under every preset. FP8 has those already."""
    return INT8_ROWS if source_encoding in FLOATS and not columns % _INT8_ROWS_BLOCK else source_encoding
