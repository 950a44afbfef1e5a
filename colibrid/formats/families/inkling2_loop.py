"""Thinking Machines' multimodal Inkling 2 Mini, of which we run the text model. Its GGUFs hold only that."""

from colibrid.formats.families import inkling2_loop_text

FAMILY = inkling2_loop_text.FAMILY._replace(gguf=None, is_multimodal=True)
