"""What DeepSeek V4 and GLM-5.3-Flash share: manifold-constrained hyper-connections, and a clamped SwiGLU."""

from colibrid.common.errors import ColibriError
from colibrid.formats.config_values import Config
from colibrid.formats.gguf_keys import Keys

_PARTS = [(sublayer, part) for sublayer in ("attn", "ffn") for part in ("fn", "base", "scale")]
STREAM_ALIASES = {f".hc_{sublayer}_{part}": f".{sublayer}_hc.{part}" for sublayer, part in _PARTS}
STREAM_TENSORS = {f"hc_{sublayer}_{part}.weight": f"{sublayer}_hc.{part}" for sublayer, part in _PARTS}


def _swiglu_limit(keys: Keys) -> float:
    """A file states it for each layer, of routed experts and of shared ones."""
    limits = set()
    for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        if keys.raw(key) is not None:
            limits |= set(keys.get_each(key, float))
    if len(limits) != 1:
        raise ColibriError(f"{keys.path} must have the same swiglu_clamp_exp and swiglu_clamp_shexp in every layer")
    return limits.pop()


def streams_config(keys: Keys) -> Config:
    return {
        "hc_mult": keys.get("hyper_connection.count", int),
        "hc_sinkhorn_iters": keys.get("hyper_connection.sinkhorn_iterations", int),
        "hc_eps": keys.get("hyper_connection.epsilon", float),
        "swiglu_limit": _swiglu_limit(keys),
    }
