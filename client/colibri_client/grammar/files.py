"""A grammar that a user has saved, checked before any model is loaded."""

import re
from pathlib import Path

from colibri_client.grammar.gbnf import from_gbnf
from colibri_client.grammar.json_types import Schema
from colibri_client.grammar.lark import check_grammar, from_schema
from colibrid.common.documents import parse_json, read_text, require_shallow
from colibrid.common.errors import ColibriError

_KEYWORDS = re.compile(
    r"\$\w+|x-.*|type|enum|const|(pattern|additional|unevaluated|min|max)?[pP]roperties|propertyNames|required|"
    r"(prefix|additional|unevaluated|unique|min|max)?[iI]tems|(min|max)?[cC]ontains|(any|all|one)Of|not|if|then|else|"
    r"(min|max)Length|pattern|format|(exclusiveM|m)(in|ax)imum|multipleOf|dependen\w+|content\w+|definitions|id|"
    r"title|description|default|examples?|deprecated|nullable|readOnly|writeOnly|discriminator"
)


def _check_keywords(schema: Schema) -> Schema:
    """The standard passes over unknown ones, so a slip, or an example in place of a schema, would allow anything."""
    if unknown := [key for key in schema if not _KEYWORDS.fullmatch(key)]:
        advice = 'Give only what is under "schema"' if "schema" in schema else 'A key of your own must start with "x-"'
        raise ColibriError(f"{unknown[0]!r:.100} is no keyword of JSON Schema. {advice}")
    return schema


def read_grammar(path: Path, is_schema: bool) -> str:
    text = read_text(path)
    schema = require_shallow(parse_json(text, Schema, path), path) if is_schema else None
    if not is_schema and text.lstrip().startswith("{"):
        raise ColibriError(f"{path} is JSON, not GBNF. For a schema, use --json-schema")
    try:
        return check_grammar(from_gbnf(text) if schema is None else from_schema(_check_keywords(schema)))
    except ColibriError as error:
        raise ColibriError(f"{path}: {error}") from error
