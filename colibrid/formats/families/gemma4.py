"""Google's multimodal Gemma 4 MoE. Its GGUFs hold only the text model."""

from colibrid.formats.families import gemma4_text

FAMILY = gemma4_text.FAMILY._replace(gguf=None, is_multimodal=True)
