"""Tiny models that see, as checkpoints and as GGUFs with an mmproj file, and pictures for them."""

import base64
import io
import json
import re
from pathlib import Path

import gguf
import numpy as np
import PIL.Image
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file, save_file

from tests.support import tiny
from tests.support.gguf_files import add_metadata, write_gguf

OPENING, PLACEHOLDER, CLOSING = range(259, 262)
_CONTROLS = {
    "qwen": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    "gemma": ["<|image>", "<|image|>", "<image|>"],
}
_SIZES = {"vocab_size": 262, "max_position_embeddings": 4096}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 60,
    "intermediate_size": 45,
    "num_heads": 3,
    "patch_size": 4,
    "num_position_embeddings": 49,
    "deepstack_visual_indexes": [],
}
_GEMMA_TOWER = {
    "num_hidden_layers": 2,
    "hidden_size": 50,
    "intermediate_size": 45,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "head_dim": 20,
    "patch_size": 4,
    "position_embedding_size": 90,
    "standardize": True,
}
# Its last pair is past the section of columns.
_UNEVEN = tiny.QWEN35["rope_parameters"] | {"partial_rotary_factor": 0.5, "mrope_section": [3, 2, 1]}
MODELS = {
    "qwen3.5": tiny.QWEN35 | _SIZES,
    "gemma4": tiny.GEMMA | _SIZES | {"use_bidirectional_attention": "vision"},  # Its window is shorter than an image.
    "flash-next": tiny.FLASH_NEXT | _SIZES,
    "qwen3.5-dense": tiny.QWEN35_DENSE | _SIZES | {"rope_parameters": _UNEVEN},
    "gemma4-causal": tiny.GEMMA | _SIZES,
}
SIZES = [(101, 67), (13, 9), (150, 333)]  # Qwen keeps the first, enlarges the second and shrinks the third.
TEXTS = ["Look at these. ", "And at this one, which is the last. " * 3]
RECORDED = Path(__file__).parents[1] / "data/reference_image_logits.npz"
RECORDED_POSITIONS = slice(None, None, -23)


def picture(width, height, seed=0):
    noise = np.random.RandomState(seed + width).randint(256, size=(height // 4 + 1, width // 4 + 1, 3))
    return PIL.Image.fromarray(noise.astype(np.uint8).repeat(4, 0).repeat(4, 1)[:height, :width])


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def png(width=101, height=67, seed=0):
    return encoded(picture(width, height, seed))


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def messages():
    first, second, third = (png(*size) for size in SIZES)
    return [
        {"role": "user", "content": TEXTS[0], "images": [first, second]},
        {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": TEXTS[1], "images": [third]},
    ]


def expected_prompt(counts):
    """Of `messages`, from the number of each image's tokens."""
    first, second, third = ([OPENING, *[PLACEHOLDER] * count, CLOSING] for count in counts)

    def turn(role, *content):
        return [tiny.ROLE, *role.encode(), tiny.TEXT, *content, tiny.END]

    return [
        *turn("user", *first, *second, *TEXTS[0].encode()),
        *turn("assistant", *b"Yes."),
        *turn("user", *third, *TEXTS[1].encode()),
        *turn("assistant")[:-1],
    ]


def qwen_shapes(tower):
    dim, hidden, patch = tower["hidden_size"], tower["intermediate_size"], tower["patch_size"]
    layer = {"norm1": (dim,), "norm2": (dim,), "attn.qkv": (3 * dim, dim), "attn.proj": (dim, dim)}
    layer |= {"mlp.linear_fc1": (hidden, dim), "mlp.linear_fc2": (dim, hidden)}
    modules = {f"blocks.{number}.{name}": shape for number in range(tower["depth"]) for name, shape in layer.items()}
    modules |= {"patch_embed.proj": (dim, 3, 2, patch, patch), "merger.norm": (dim,)}
    modules |= {"merger.linear_fc1": (4 * dim, 4 * dim), "merger.linear_fc2": (tower["out_hidden_size"], 4 * dim)}
    shapes = {"model.visual.pos_embed.weight": (tower["num_position_embeddings"], dim)}
    for name, shape in modules.items():
        shapes |= {f"model.visual.{name}.weight": shape, f"model.visual.{name}.bias": shape[:1]}
    return shapes


def gemma_shapes(tower, width):
    dim, hidden, head = tower["hidden_size"], tower["intermediate_size"], tower["head_dim"]
    heads = tower["num_attention_heads"] * head
    layer = {f"self_attn.{x}_proj.linear": (heads, dim) for x in "qkv"} | {"self_attn.o_proj.linear": (dim, heads)}
    layer |= {f"mlp.{x}_proj.linear": (hidden, dim) for x in ("gate", "up")} | {"mlp.down_proj.linear": (dim, hidden)}
    layer |= {f"{x}_layernorm": (dim,) for x in ("input", "post_attention", "pre_feedforward", "post_feedforward")}
    layer |= {f"self_attn.{x}_norm": (head,) for x in "qk"}
    numbers = range(tower["num_hidden_layers"])
    shapes = {f"encoder.layers.{n}.{name}.weight": shape for n in numbers for name, shape in layer.items()}
    shapes["patch_embedder.input_proj.weight"] = (dim, 3 * tower["patch_size"] ** 2)
    shapes["patch_embedder.position_embedding_table"] = (2, tower["position_embedding_size"], dim)
    shapes |= {"std_bias": (dim,), "std_scale": (dim,)}
    named = {f"model.vision_tower.{name}": shape for name, shape in shapes.items()}
    return named | {"model.embed_vision.embedding_projection.weight": (width, dim)}


def tower_tensors(shapes, seed=0, dtype=np.float32):
    random = np.random.RandomState(seed + 1)
    made = {}
    for name, shape in shapes.items():
        values = random.standard_normal(shape)
        if name.endswith("bias") or "pos" in name.rpartition("layers")[2].replace("post", ""):
            values = values / 4
        elif len(shape) == 1:  # Gemma's scores have no scale, so its norms of queries and keys must be small.
            values = (1 + values / 4) / (2 if re.search("[qk]_norm", name) else 1)
        else:
            values = values / np.prod(shape[1:]) ** 0.5
        made[name] = values.astype(np.float32).astype(dtype)
    return made


def write_text_model(folder, name, seed=0, **changes):
    tiny.write_model(folder, seed, **MODELS[name] | changes)
    (folder / "tokenizer.json").write_text(tiny.tokenizer_json(_CONTROLS["gemma" if "gemma" in name else "qwen"]))
    return folder


def _tower_of(name, width, sizes):
    """Its part of config.json, its processor's file, and its tensors' shapes."""
    if "gemma" in name:
        tower = _GEMMA_TOWER | sizes
        processor = {"patch_size": tower["patch_size"], "max_soft_tokens": 280 if sizes else 70}
        processor |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
        return tower, ("processor_config.json", {"image_processor": processor}), gemma_shapes(tower, width)
    tower = _QWEN_TOWER | {"out_hidden_size": width} | sizes
    size = (
        {"shortest_edge": 1 << 16, "longest_edge": 1 << 24} if sizes else {"shortest_edge": 999, "longest_edge": 9999}
    )
    processor = {"patch_size": tower["patch_size"], "size": size}
    processor |= {"image_mean": [0.5, 0.25, 0.75], "image_std": [0.5, 0.25, 1.0]}
    return tower, ("preprocessor_config.json", processor), qwen_shapes(tower)


def write_model(folder, name="qwen3.5", seed=0, dtype=np.float32, tower_sizes=None, **changes):
    """As a release: the tower shares the second of two shards. With `tower_sizes`, it has the real processor."""
    write_text_model(folder, name, seed, **changes)
    text = json.loads((folder / "config.json").read_text())
    tower, (processor_file, processor), shapes = _tower_of(name, text["hidden_size"], tower_sizes or {})
    config = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "vision_config": tower}
    config |= {"tie_word_embeddings": text["tie_word_embeddings"], "image_token_id": PLACEHOLDER}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / processor_file).write_text(json.dumps(processor))
    stored = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    first = {re.sub(r"^model\.", "model.language_model.", key): values for key, values in stored.items()}
    second = dict([first.popitem()]) | tower_tensors(shapes, seed, dtype)
    shards = {"model-00001-of-00002.safetensors": first, "model-00002-of-00002.safetensors": second}
    for file, tensors in shards.items():
        save_file(tensors, folder / file, {"format": "pt"})
    weight_map = {key: file for file, tensors in shards.items() for key in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def _as_in_mmproj(tensors, patch):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 32)
    own = {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2", "merger.norm": "v.post_ln"}
    for name, values in tensors.items():
        stem, _, suffix = name.removeprefix("model.visual.").rpartition(".")
        if stem in own:
            yield f"{own[stem]}.{suffix}", values
        elif name.endswith("patch_embed.proj.weight"):
            yield from (("v.patch_embd.weight", values[:, :, 0]), ("v.patch_embd.weight.1", values[:, :, 1]))
        elif name.endswith("input_proj.weight"):
            yield "v.patch_embd.weight", values.reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2)
        else:
            known = name.replace("model.visual.", "visual.").replace(".linear.", ".").replace("_table", "_table.weight")
            known = known.replace("model.vision_tower.encoder.", "vision_model.model.")
            yield names.get_name(known, (".weight", ".bias")), values


def write_mmproj(path, name="qwen3.5", seed=0, encoding=Type.F32, metadata=None, tower_sizes=None, width=None):
    """The tower that `write_model` gives the same model. Matrices whose rows aren't whole blocks get float16."""
    width = width or (tiny.CONFIG | MODELS[name])["hidden_size"]
    tower, (_, processor), shapes = _tower_of(name, width, tower_sizes or {})
    keys = {
        "block_count": tower.get("depth") or tower["num_hidden_layers"],
        "embedding_length": tower["hidden_size"],
        "feed_forward_length": tower["intermediate_size"],
        "attention.head_count": tower.get("num_heads") or tower["num_attention_heads"],
        "attention.layer_norm_epsilon": 1e-6,
        "projection_dim": width,
        "patch_size": tower["patch_size"],
        "image_size": 48 * tower["patch_size"],
        "image_mean": processor.get("image_mean", [0.0] * 3),
        "image_std": processor.get("image_std", [1.0] * 3),
    }
    kind = {"clip.vision.projector_type": "gemma4v"} if "gemma" in name else {"clip.projector_type": "qwen3vl_merger"}
    kind |= {"clip.has_vision_encoder": True, "clip.use_gelu": True}
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "clip")
    add_metadata(writer, kind | {f"clip.vision.{key}": value for key, value in keys.items()} | (metadata or {}))
    for theirs, values in _as_in_mmproj(tower_tensors(shapes, seed), tower["patch_size"]):
        is_matrix = values.ndim == 2 and "position" not in theirs
        is_whole = not values.shape[-1] % gguf.GGML_QUANT_SIZES[encoding][0]
        chosen = (encoding if is_whole else Type.F16) if is_matrix else Type.F32
        writer.add_tensor(theirs, gguf.quantize(np.ascontiguousarray(values), chosen), raw_dtype=chosen)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_text_gguf(path, name="qwen3.5", changes=None, **options):
    folder = write_text_model(path.parents[1] / f"text of {path.stem}", name, **changes or {})
    return write_gguf(folder, path, **options)
