"""Where ollama's converter differs from llama.cpp's. Its headers are translated, so the families know only one."""

from colibrid.formats.gguf.header import Header, Metadata, TensorInfo

# Without images, the three positions of a Qwen-VL's RoPE are equal, which makes its text model a plain Qwen.
_ARCHITECTURES = {"glm4moelite": "deepseek2", "qwen25vl": "qwen2", "qwen3vl": "qwen3", "qwen3vlmoe": "qwen3moe"}
_NOT_TEXT = ("v.", "a.", "mm.", "model.vision_tower.")  # the towers for images and audio, and their projectors
_MTP = "mtp."  # Qwen's head, under its checkpoint's names. Whether its norms have had their 1 added is not known
_LLAMA3_END_OF_TURN = 128009


def _text_entries(entries: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    return {
        name.replace(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale"): entry
        for name, entry in entries.items()
        if not name.startswith((*_NOT_TEXT, _MTP))
    }


def _renamed(metadata: Metadata, theirs: str) -> Metadata:
    ours = _ARCHITECTURES[theirs]
    renamed = {
        ours + key.removeprefix(theirs) if key.startswith(f"{theirs}.") else key: value
        for key, value in metadata.items()
    }
    if theirs == "glm4moelite":
        # Here these are the latent's sizes, and the keys without "_mla" a head's. llama.cpp has it the other way.
        for each in ("key", "value"):
            renamed.pop(f"{ours}.attention.{each}_length_mla", None)
        renamed["tokenizer.ggml.pre"] = "glm4"
    return renamed | {"general.architecture": ours}


def _corrections(metadata: Metadata, entries: dict[str, TensorInfo]) -> Metadata:
    """The keys that ollama leaves out or fills in wrongly, because its own engine never reads them."""
    match metadata.get("general.architecture"):
        case "gemma4" if metadata.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in metadata:
            return {"tokenizer.ggml.model": "gemma4"}
        case "llama" if metadata.get("tokenizer.ggml.pre", "") in ("", "default"):
            tokens = metadata.get("tokenizer.ggml.tokens")
            if isinstance(tokens, list) and "<|eot_id|>" in tokens[_LLAMA3_END_OF_TURN : _LLAMA3_END_OF_TURN + 1]:
                return {"tokenizer.ggml.pre": "llama-bpe"}
        case "qwen3moe" if "qwen3moe.expert_feed_forward_length" not in metadata:
            if (down := entries.get("blk.0.ffn_down_exps.weight")) and down.shape:
                return {"qwen3moe.expert_feed_forward_length": down.shape[-1]}
    return {}


def as_llama_cpp(header: Header) -> Header:
    """The header that llama.cpp's converter would have written for the text model. One that it did write stays."""
    metadata = header.metadata
    architecture = metadata.get("general.architecture")
    if isinstance(architecture, str) and architecture in _ARCHITECTURES:
        metadata = _renamed(metadata, architecture)
    entries = _text_entries(header.entries)
    return header._replace(metadata=metadata | _corrections(metadata, entries), entries=entries)
