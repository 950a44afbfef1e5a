"""llama.cpp's grammars, as Lark for llguidance.

llguidance's own conversion makes greedy lexemes of the leaf rules, so it rejects text that the grammar allows, as with
`[a-z]+ "s"`. Here every lexeme is one character.
"""

import re

from llguidance import gbnf_to_lark as ast

from colibri_client.grammar.matcher import GrammarError, check_chain, check_size

# As its parser leaves them, which drops the leading zeros of \u and \U. So those are written out beforehand.
_CHARACTER = re.compile(r"\\x..|\\.|.", re.DOTALL)
_UNICODE_ESCAPE = re.compile(r"\\\\|\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})")
_NAMED = {"n": "\n", "r": "\r", "t": "\t"}


def _written_out(escape: re.Match[str]) -> str:
    digits = escape[1] or escape[2]
    if not digits:
        return escape[0]
    return f"\\x{code:02x}" if (code := int(digits, 16)) < 256 else chr(code)


def _code(character: str) -> str:
    if character.startswith("\\x"):
        return f"\\x{{{character[2:]}}}"
    return f"\\x{{{ord(_NAMED.get(character[1:], character[-1])):x}}}"


def _class(source: str) -> str:
    if source == ".":
        return "/(?s:.)/"
    negation = "^" if source.startswith("[^") else ""
    characters = _CHARACTER.findall(source[1:-1].removeprefix("^"))
    parts = []
    while characters:
        is_range = len(characters) > 2 and characters[1] == "-"
        parts.append("-".join(map(_code, characters[: 3 if is_range else 1 : 2])))
        del characters[: 3 if is_range else 1]
    return f"/[{negation}{''.join(parts)}]/"


def _lark(node: ast.ASTNode, names: dict[str, str]) -> str:
    match node:
        case ast.LiteralNode():
            return " ".join(f"/{_code(each)}/" for each in _CHARACTER.findall(node.value)) or '""'
        case ast.RegexNode():
            return _class(node.rx)
        case ast.RuleRefNode():
            if node.name not in names:
                raise GrammarError(f"bad grammar: the rule {node.name} is not defined")
            return names[node.name]
        case ast.RepetitionNode():
            return f"({_lark(node.node, names)}){{{node.min_times},{'' if node.max_times is None else node.max_times}}}"
    joint = " | " if isinstance(node, ast.AlternativeNode) else " "
    return f"({joint.join(_lark(child, names) for child in node.children())})" if node.children() else '""'


def _rule(name: str, body: ast.ASTNode, names: dict[str, str]) -> str:
    """`x ::= a x | b` is written as `a* b`. With the recursion, each repeat would make every later mask slower."""
    repeated = []
    last = []
    for alternative in body.children() if isinstance(body, ast.AlternativeNode) else [body]:
        parts = alternative.children() if isinstance(alternative, ast.SequenceNode) else []
        if len(parts) > 1 and isinstance(parts[-1], ast.RuleRefNode) and parts[-1].name == name:
            repeated.append(" ".join(_lark(part, names) for part in parts[:-1]))
        else:
            last.append(_lark(alternative, names))
    return f"({' | '.join(repeated)})* ({' | '.join(last)})" if repeated and last else _lark(body, names)


def _depth(node: ast.ASTNode) -> int:
    return 1 + max(map(_depth, node.children()), default=0)


def from_gbnf(text: str) -> str:
    check_size(len(text))
    try:
        rules = ast.GrammarParser().parse(_UNICODE_ESCAPE.sub(_written_out, text).rstrip())
        if "root" not in rules:
            raise GrammarError("bad grammar: it has no rule named root")
        check_chain(sum(_depth(rule.alternatives) for rule in rules.values()))
        names = {name: f"rule_{number}" for number, name in enumerate(rules)} | {"root": "start"}
        return "\n".join(f"{names[name]}: {_rule(name, rule.alternatives, names)}" for name, rule in rules.items())
    except RecursionError as error:
        raise GrammarError("bad grammar: it is nested too deeply") from error
    except (ast.GbnfToLarkError, ValueError, OverflowError) as error:
        raise GrammarError(f"bad grammar: {error}") from error
