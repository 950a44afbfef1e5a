"""The models that `pull` suggests when it is given none. The table has all that an estimate needs."""

from typing import NamedTuple

from colibrid.gpu.slots import dense_groups
from colibrid.planning.forecast import ModelShape
from colibrid.planning.offers import Advice, Machine, offer_of
from colibrid.planning.vram_split import VramShape
from colibrid.policy.slabs import ExpertCache

READING_SPEED = 8  # tokens a second, which keep ahead of most readers
_GB = 10**9


class Suggestion(NamedTuple):
    """The sizes in memory are worked out from each model's config and its quantisation's usual encodings."""

    source: str
    download_gb: float
    dense_gb: float
    head_gb: float  # the part of the dense weights that makes the logits
    experts_gb: float
    layers: int  # those with experts
    experts: int  # in each
    top_k: int
    kv_kib: int  # for each token, past any sliding windows

    def shape(self) -> ModelShape:
        layer_bytes = int((self.dense_gb - self.head_gb) * _GB) // self.layers
        sizes = {f"model.layers.{layer}.": layer_bytes for layer in range(self.layers)}
        sizes["lm_head.weight"] = int(self.head_gb * _GB)
        expert_bytes = int(self.experts_gb * _GB) // (self.layers * self.experts)
        experts = [(layer, expert_bytes) for layer in range(self.layers) for _ in range(self.experts)]
        dense_bytes = sum(sizes.values())
        cache = ExpertCache(dense_bytes, [expert_bytes] * len(experts), self.layers, self.kv_kib * 1024)
        in_vram = VramShape(dense_groups(sizes, None), experts, None)
        return ModelShape(cache, dense_bytes, self.top_k * self.layers, in_vram)


# In order of size.
SUGGESTIONS = (
    Suggestion("ibm-granite/granite-3.1-1b-a400m-instruct", 2.67, 0.137, 0.053, 0.68, 24, 32, 8, 48),
    Suggestion("allenai/OLMoE-1B-7B-0125-Instruct-GGUF:Q4_K_M", 4.21, 0.31, 0.085, 3.9, 16, 64, 8, 128),
    Suggestion("openai/gpt-oss-20b", 13.8, 1.91, 0.62, 10.2, 24, 32, 4, 24),
    Suggestion("unsloth/gemma-4-26B-A4B-it-GGUF:UD-Q4_K_M", 16.9, 2.6, 0.78, 14.3, 30, 128, 8, 20),
    Suggestion("unsloth/Qwen3-30B-A3B-Instruct-2507-GGUF:Q4_K_M", 18.6, 1.0, 0.26, 17.6, 48, 128, 8, 96),
    Suggestion("unsloth/Qwen3.6-35B-A3B-GGUF:UD-Q4_K_XL", 22.1, 2.55, 0.54, 19.5, 40, 256, 8, 20),
    Suggestion("unsloth/GLM-4.5-Air-GGUF:Q4_K_M", 73.0, 4.7, 0.51, 66.0, 45, 128, 8, 184),
    Suggestion("unsloth/Qwen3-235B-A22B-Instruct-2507-GGUF:Q4_K_M", 142.2, 4.9, 0.51, 137.3, 94, 128, 8, 188),
    Suggestion("unsloth/GLM-5.2-GGUF:UD-Q4_K_XL", 467.0, 20.0, 1.0, 440.0, 75, 256, 8, 93),
)


def suggest(machine: Machine) -> Advice:
    """Recommends the largest model that writes as fast as one reads, or else the fastest."""
    offers = [offer_of(each.source, round(each.download_gb * _GB), each.shape(), machine) for each in SUGGESTIONS]
    speeds = {each.source: each.tokens_per_second or 0 for each in offers if not each.problem}
    fast = [source for source, speed in speeds.items() if speed >= READING_SPEED]
    return Advice(offers, fast[-1] if fast else max(speeds, key=speeds.__getitem__, default=None))
