"""Translating llama.cpp's GBNF grammars into the Lark rules that llguidance compiles.

llguidance ships a translator too, but that one misreads escapes and `.`, and its greedy lexemes
change the language.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from moekit.errors import MoekitError

TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*)
      | (?P<rule>[A-Za-z0-9_-]+)[ \t]*::=
      | (?P<name>[A-Za-z0-9_-]+)
      | "(?P<literal>(?:[^"\\]|\\.)*+)"
      | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
      | (?P<any>\.)
      | (?P<operator>[()|])
      | (?P<repetition>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
      | (?P<unknown>.)""",
    re.VERBOSE | re.DOTALL,
)
CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in '"\\[]-'}


class GbnfSymbol(NamedTuple):
    """One item of a rule's body."""

    kind: str  # "name" refers to a rule, "literal" is a string, and "lark" is Lark's own syntax.
    text: str


OPEN = GbnfSymbol("lark", "(")
CLOSE = GbnfSymbol("lark", ")")
EMPTY = GbnfSymbol("literal", "")


def to_lark_rules(grammar: str, start: str) -> dict[str, str]:
    """Return Lark rules, of which the one named `start` matches what the grammar's `root` does.

    A grammar without recursion is a regular expression, and becomes one lexeme, which is fast. In
    any other, each character is a lexeme: llguidance's lexer is greedy, so a longer one could
    swallow what the next needs.
    """
    rules = _parse(grammar)
    references = {name: [s.text for s in body if s.kind == "name"] for name, body in rules.items()}
    if missing := {"root"}.union(*references.values()) - rules.keys():
        raise _invalid_grammar_error(f"it does not define the rule {min(missing):.50}")
    is_regular = False
    with suppress(CycleError):
        TopologicalSorter(references).prepare()
        is_regular = True
    names = {name: f"{'GBNF' if is_regular else 'gbnf'}{n}" for n, name in enumerate(rules)}

    def to_lark(symbol: GbnfSymbol) -> str:
        if symbol.kind == "literal":
            pieces = [symbol.text] if is_regular or not symbol.text else symbol.text
            return f"({' '.join(map(json.dumps, pieces))})"
        return names[symbol.text] if symbol.kind == "name" else symbol.text

    bodies = {names[name]: " ".join(map(to_lark, body)) for name, body in rules.items()}
    return {start: names["root"]} | bodies


def _parse(grammar: str) -> dict[str, list[GbnfSymbol]]:
    rules: dict[str, list[GbnfSymbol]] = {}
    body: list[GbnfSymbol] | None = None
    open_groups: list[int] = []  # The index in `body` of each open parenthesis.
    operand: int | None = None  # The index of the item that a repetition would apply to.
    for token in TOKEN.finditer(grammar):
        kind = str(token.lastgroup)
        text = token[kind]
        if kind == "space":
            continue
        if kind == "rule" and not open_groups:
            if text in rules:
                raise _invalid_grammar_error(f"it defines the rule {text:.50} twice")
            body = rules[text] = []
            operand = None
        elif body is not None and kind in ("name", "literal", "set", "any"):
            operand = len(body)
            body.append(_to_symbol(kind, text))
        elif body is not None and kind == "repetition" and operand is not None:
            times = "".join(text.split())
            repeated = [OPEN, *body[operand:], GbnfSymbol("lark", times), CLOSE]
            body[operand:] = [EMPTY] if re.fullmatch(r"\{0+(,0+)?\}", times) else repeated
        elif body is not None and kind == "operator" and (text != ")" or open_groups):
            if text == "(":
                open_groups.append(len(body))
            operand = open_groups.pop() if text == ")" else None
            body.append(GbnfSymbol("lark", text))
        else:
            line = grammar.count("\n", 0, token.start()) + 1
            raise _invalid_grammar_error(f"line {line} has an unexpected {token[0]!r:.30}")
    if open_groups:
        raise _invalid_grammar_error("a parenthesis is not closed")
    return rules


def _to_symbol(kind: str, text: str) -> GbnfSymbol:
    match kind:
        case "literal":
            return GbnfSymbol(kind, "".join(map(_unescape, CHARACTER.findall(text))))
        case "set" if text != "^":
            return GbnfSymbol("lark", f"/[{''.join(_iter_set_members(text))}]/")
        case "any" | "set":
            return GbnfSymbol("lark", "/(?s:.)/")
    return GbnfSymbol(kind, text)


def _iter_set_members(text: str) -> Iterator[str]:
    """Yield a character class's parts, as code points so that none is special in the regex."""
    if text.startswith("^"):
        yield "^"
    characters = CHARACTER.findall(text.removeprefix("^"))
    may_start_range = False
    is_in_range = False
    for index, character in enumerate(characters):
        if character == "-" and may_start_range and index < len(characters) - 1:
            yield "-"
            may_start_range = False
            is_in_range = True
        else:
            yield f"\\x{{{ord(_unescape(character)):x}}}"
            may_start_range = not is_in_range
            is_in_range = False


def _unescape(character: str) -> str:
    if len(character) == 1:
        return character
    with suppress(KeyError, ValueError, OverflowError):
        return ESCAPES[character[1]] if len(character) == 2 else chr(int(character[2:], 16))
    raise _invalid_grammar_error(f"{character} is not an escape")


def _invalid_grammar_error(cause: str) -> MoekitError:
    return MoekitError(f"The grammar is not valid GBNF: {cause}. Correct it.")
