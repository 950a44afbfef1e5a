"""Google's multimodal Gemma 4 MoE, of which we run the text model. Its GGUFs hold only that."""

from colibrid.formats.families import gemma4_text

FAMILY = gemma4_text.FAMILY._replace(gguf=None, is_multimodal=True)
