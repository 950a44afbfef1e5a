"""A grammar that a user has saved, checked before any model is loaded."""

from pathlib import Path

from colibri_client.generation.gbnf import from_gbnf
from colibri_client.generation.grammars import check_grammar, from_schema
from colibri_client.generation.messages import Schema
from colibrid.documents import parse_json, read_text, require_shallow
from colibrid.errors import ColibriError


def read_grammar(path: Path, is_schema: bool) -> str:
    text = read_text(path)
    schema = require_shallow(parse_json(text, Schema, path), path) if is_schema else None
    try:
        return check_grammar(from_gbnf(text) if schema is None else from_schema(schema))
    except ColibriError as error:
        raise ColibriError(f"{path}: {error}") from error
