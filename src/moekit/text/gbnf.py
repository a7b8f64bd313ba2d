"""Translates llama.cpp's GBNF grammars into the Lark rules that llguidance compiles.

llguidance ships a translator too, but that one misreads escapes and `.`, and its time grows with
the square of the number of rules.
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
      | (?P<operator>[()|*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
      | (?P<unknown>.)""",
    re.VERBOSE | re.DOTALL,
)
CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in '"\\[]-'}

LARGEST_LEXEME = 4096
"""In symbols, with other rules written out. The lexer's memory grows with the square of this."""


class Symbol(NamedTuple):
    text: str  # in Lark's syntax, unless it refers to a rule
    is_reference: bool = False


def lark_rules(grammar: str, start: str) -> dict[str, str]:
    """Lark rules, of which the one named `start` matches what the grammar's `root` does."""
    rules = _parse(grammar)
    references = {name: [s.text for s in body if s.is_reference] for name, body in rules.items()}
    if missing := {"root"}.union(*references.values()) - rules.keys():
        raise _invalid(f"it does not define the rule {min(missing):.50}")

    # A rule without recursion is a regular expression, which the lexer matches much faster.
    sizes: dict[str, int] = {}
    order = TopologicalSorter(references)
    with suppress(CycleError):
        order.prepare()
    while order.is_active():
        for name in order.get_ready():
            sizes[name] = len(rules[name]) + sum(sizes[other] for other in references[name])
            order.done(name)
    names = {
        name: f"GBNF{index}" if sizes.get(name, LARGEST_LEXEME) < LARGEST_LEXEME else f"gbnf{index}"
        for index, name in enumerate(rules)
    }
    return {start: names["root"]} | {
        names[name]: " ".join(names[s.text] if s.is_reference else s.text for s in body)
        for name, body in rules.items()
    }


def _parse(grammar: str) -> dict[str, list[Symbol]]:
    rules: dict[str, list[Symbol]] = {}
    body: list[Symbol] | None = None
    for token in TOKEN.finditer(grammar):
        kind = str(token.lastgroup)
        if kind == "rule":
            if token[kind] in rules:
                raise _invalid(f"it defines the rule {token[kind]:.50} twice")
            body = rules[token[kind]] = []
        elif kind != "space":
            if kind == "unknown" or body is None:
                line = grammar.count("\n", 0, token.start()) + 1
                raise _invalid(f"line {line} has an unexpected {token[0]!r:.30}")
            body.append(_symbol(kind, token[kind]))
    return rules


def _symbol(kind: str, text: str) -> Symbol:
    match kind:
        case "literal":
            return Symbol(json.dumps("".join(map(_unescaped, CHARACTER.findall(text)))))
        case "set" if text != "^":
            return Symbol(f"/[{''.join(_set_members(text))}]/")
        case "any" | "set":
            return Symbol("/(?s:.)/")
        case "operator":
            return Symbol("".join(text.split()))
    return Symbol(text, is_reference=True)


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
