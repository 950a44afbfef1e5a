"""What transformers and sentence-transformers compute, in float32."""

import sentence_transformers
import torch
import transformers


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


def reference_embeddings(folder, texts):
    options = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
    return sentence_transformers.SentenceTransformer(str(folder), **options).encode(texts)


def reference_scores(folder, query, documents):
    model = sentence_transformers.CrossEncoder(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.predict([(query, document) for document in documents])
