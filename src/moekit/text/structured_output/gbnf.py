"""Translates llama.cpp's GBNF grammars into the Lark rules that llguidance compiles.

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
    kind: str  # a reference to a rule, a literal, or text in Lark's syntax
    text: str


OPEN, CLOSE, EMPTY = GbnfSymbol("lark", "("), GbnfSymbol("lark", ")"), GbnfSymbol("literal", "")


def to_lark_rules(grammar: str, start: str) -> dict[str, str]:
    """Lark rules, of which the one named `start` matches what the grammar's `root` does.

    A grammar without recursion is a regular expression, and becomes one lexeme, which is fast. In
    any other, each character is a lexeme: llguidance's lexer is greedy, so a longer one could
    swallow what the next needs.
    """
    rules = _parse(grammar)
    references = {name: [s.text for s in body if s.kind == "name"] for name, body in rules.items()}
    if missing := {"root"}.union(*references.values()) - rules.keys():
        raise _invalid(f"it does not define the rule {min(missing):.50}")
    is_regular = False
    with suppress(CycleError):
        TopologicalSorter(references).prepare()
        is_regular = True
    names = {name: f"{'GBNF' if is_regular else 'gbnf'}{n}" for n, name in enumerate(rules)}

    def written(symbol: GbnfSymbol) -> str:
        if symbol.kind == "literal":
            pieces = [symbol.text] if is_regular or not symbol.text else symbol.text
            return f"({' '.join(map(json.dumps, pieces))})"
        return names[symbol.text] if symbol.kind == "name" else symbol.text

    bodies = {names[name]: " ".join(map(written, body)) for name, body in rules.items()}
    return {start: names["root"]} | bodies


def _parse(grammar: str) -> dict[str, list[GbnfSymbol]]:
    rules: dict[str, list[GbnfSymbol]] = {}
    body: list[GbnfSymbol] | None = None
    groups: list[int] = []  # where each open parenthesis is
    operand: int | None = None  # where the item begins that a repetition would apply to
    for token in TOKEN.finditer(grammar):
        kind = str(token.lastgroup)
        text = token[kind]
        if kind == "space":
            continue
        if kind == "rule" and not groups:
            if text in rules:
                raise _invalid(f"it defines the rule {text:.50} twice")
            body, operand = rules.setdefault(text, []), None
        elif body is not None and kind in ("name", "literal", "set", "any"):
            operand = len(body)
            body.append(_item(kind, text))
        elif body is not None and kind == "repetition" and operand is not None:
            times = "".join(text.split())
            repeated = [OPEN, *body[operand:], GbnfSymbol("lark", times), CLOSE]
            body[operand:] = [EMPTY] if re.fullmatch(r"\{0+(,0+)?\}", times) else repeated
        elif body is not None and kind == "operator" and (text != ")" or groups):
            if text == "(":
                groups.append(len(body))
            operand = groups.pop() if text == ")" else None
            body.append(GbnfSymbol("lark", text))
        else:
            line = grammar.count("\n", 0, token.start()) + 1
            raise _invalid(f"line {line} has an unexpected {token[0]!r:.30}")
    if groups:
        raise _invalid("a parenthesis is not closed")
    return rules


def _item(kind: str, text: str) -> GbnfSymbol:
    match kind:
        case "literal":
            return GbnfSymbol(kind, "".join(map(_unescaped, CHARACTER.findall(text))))
        case "set" if text != "^":
            return GbnfSymbol("lark", f"/[{''.join(_set_members(text))}]/")
        case "any" | "set":
            return GbnfSymbol("lark", "/(?s:.)/")
    return GbnfSymbol(kind, text)


def _set_members(text: str) -> Iterator[str]:
    """Characters are written as numbers, so that none has a meaning in the regular expression."""
    if text.startswith("^"):
        yield "^"
    characters, may_start_range = CHARACTER.findall(text.removeprefix("^")), False
    is_in_range = False
    for index, character in enumerate(characters):
        if character == "-" and may_start_range and index < len(characters) - 1:
            yield "-"
            may_start_range, is_in_range = False, True
        else:
            yield f"\\x{{{ord(_unescaped(character)):x}}}"
            may_start_range, is_in_range = not is_in_range, False


def _unescaped(character: str) -> str:
    if len(character) == 1:
        return character
    with suppress(KeyError, ValueError, OverflowError):
        return ESCAPES[character[1]] if len(character) == 2 else chr(int(character[2:], 16))
    raise _invalid(f"{character} is not an escape")


def _invalid(cause: str) -> MoekitError:
    return MoekitError(f"The grammar is not valid GBNF: {cause}. Correct it.")
