"""What transformers and sentence-transformers compute, in float32."""

import sentence_transformers
import torch
import transformers

from tests.support import towers


def model_class(folder):
    """These multimodal families have no class that loads only their text model."""
    is_whole = transformers.AutoConfig.from_pretrained(folder).model_type in ("glm5_next", "inkling2_loop")
    return transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM


def reference_logits(folder, tokens):
    model = model_class(folder).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def image_processor(folder):
    name = "Gemma4ImageProcessorPil" if "gemma" in (folder / "config.json").read_text() else "Qwen2VLImageProcessorPil"
    return getattr(transformers, name).from_pretrained(folder)


def reference_image_logits(folder):
    """After each token of `towers.MESSAGES`, whose prompt is put together here from the processor's own counts."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    inputs = dict(image_processor(folder)([towers.picture(*size) for size in towers.SIZES], return_tensors="pt"))
    counts = inputs.pop("num_soft_tokens_per_image", None)
    counts = inputs["image_grid_thw"].prod(1) // 4 if counts is None else counts
    tokens = torch.tensor([towers.expected_prompt(map(int, counts))])
    with torch.no_grad():
        return model(tokens, mm_token_type_ids=(tokens == towers.PLACEHOLDER).int(), **inputs).logits[0].numpy()


def reference_embeddings(folder, texts):
    options = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
    return sentence_transformers.SentenceTransformer(str(folder), **options).encode(texts)


def reference_scores(folder, query, documents):
    model = sentence_transformers.CrossEncoder(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.predict([(query, document) for document in documents])
