"""Z.ai's multimodal GLM-5.3-Flash, of which we run the text model. Its GGUFs hold only that."""

from colibrid.formats.families import glm5_next_text

FAMILY = glm5_next_text.FAMILY._replace(gguf=None, is_multimodal=True)
