"""Every kind of grammar is first written as Lark, in llguidance's dialect."""

import json

from colibri_client.grammar.json_types import Schema
from colibri_client.grammar.matcher import GrammarError, check_size, compiling, problem_with
from colibri_client.grammar.schemas import enforceable, json_value


def from_schema(schema: Schema, is_strict: bool = True) -> str:
    """A keyword that can't be enforced is an error if it is strict, and is passed over otherwise."""
    return f"start: {json_value(enforceable(schema, is_strict), is_strict)}"


def from_regex(pattern: str) -> str:
    """The whole answer must match."""
    from llguidance import regex_to_lark

    check_size(len(pattern))
    return f"start: /{regex_to_lark(pattern, 'd')}/" if pattern else 'start: ""'


def from_choices(choices: list[str]) -> str:
    if not choices:
        raise GrammarError("bad grammar: there is nothing to choose from")
    return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, choices))}"


def check_grammar(grammar: str) -> str:
    """As far as can be told without a tokenizer."""
    if problem := compiling(lambda: problem_with(grammar)):
        raise GrammarError(f"bad grammar: {problem}")
    return grammar
