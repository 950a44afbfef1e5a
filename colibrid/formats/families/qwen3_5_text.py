"""The text model of Alibaba's dense Qwen3.5 and 3.6."""

from colibrid.formats.families import qwen3_5_moe_text
from colibrid.formats.families.common.qwen_hybrid import DENSE_TENSORS

FAMILY = qwen3_5_moe_text.FAMILY._replace(
    gguf=qwen3_5_moe_text.ARCHITECTURE._replace(name="qwen35", layer=DENSE_TENSORS), moe_layers=None
)
