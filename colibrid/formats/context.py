"""The longest context that a model's config declares."""

from typing import Any

from colibrid.common.documents import parse_json
from colibrid.common.errors import ColibriError


def declared_context(config_json: str) -> int | None:
    """None if it declares no limit: only a client knows its family's default."""
    whole = parse_json(config_json, dict[str, Any], "config.json")
    nested = whole.get("text_config")
    config = nested if isinstance(nested, dict) else whole
    limit = config.get("max_position_embeddings") or config.get("model_max_length")  # the second is Inkling's
    return limit if isinstance(limit, int) and 0 < limit <= 1 << 31 else None


def require_context(config_json: str, tokens: int, model: str) -> None:
    limit = declared_context(config_json)
    if limit and tokens > limit:
        raise ColibriError(f"context can't be {tokens}: the limit of {model} is {limit}")
