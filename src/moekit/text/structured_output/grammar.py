"""Compiles a request's structured output and tool calls into one llguidance grammar."""

import json
import os
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import llguidance

from moekit.errors import MoekitError
from moekit.text.parsers import (
    HERMES_TOOL_FORMAT,
    THINK_END,
    THINK_START,
    ReasoningState,
    Tool,
    ToolCallFormat,
    ToolConfig,
)
from moekit.text.structured_output import gbnf
from moekit.text.structured_output.mask_workers import MaskWorkerPool
from moekit.text.structured_output.matcher import CompiledGrammar
from moekit.text.structured_output.schema import check_keywords, check_patterns, check_regex
from moekit.text.tokenizer import Tokenizer

ANSWER_LAYOUT = {"whitespace_pattern": r" |\n[ \t]{0,64}"}
"""A model that may not indent writes worse JSON. One that is unsure fills the context with gaps."""

CALL_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MARKERS = (THINK_START, THINK_END, *HERMES_TOOL_FORMAT.start_tags, str(HERMES_TOOL_FORMAT.end_tag))
INSIDE_MARKER = re.compile("|".join(f"(?<=<)(?={marker[1:]})" for marker in MARKERS))


StructuredOutput = tuple[str, Any]
"""The name and the value of the option that an answer's text must match."""


class GuidanceTokenizer:
    """Our tokens, under the names that llguidance reads."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, size: int, eos_ids: list[int], special_ids: set[int]
    ) -> None:
        self.size, self.eos_ids, self._tokenizer = size, eos_ids, tokenizer
        self.eos_token_id, self.special_token_ids = eos_ids[0], sorted(special_ids)

    @cached_property
    def tokens(self) -> list[bytes]:
        return [self._tokenizer.token_bytes(token) for token in range(self.size)]

    def __call__(self, text: bytes) -> list[int]:
        """Text that the grammar forces, in which a marker must not become its token."""
        pieces = INSIDE_MARKER.split(text.decode())
        return [token for piece in pieces for token in self._tokenizer.encode_continuation(piece)]


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        if not (ends := sorted(token for token in eos_ids if 0 <= token < vocab_size)):
            raise MoekitError(
                "Schemas and tools need an end-of-text token. Set eos_token_id in config.json."
            )
        # A marker's own token is then never a part of free text, or of a string.
        markers = {tokenizer.token_to_id(marker) for marker in MARKERS}
        special = {
            i for i in (*tokenizer.special_ids, *markers, *ends) if i is not None and i < vocab_size
        }
        self._vocabulary = GuidanceTokenizer(tokenizer, vocab_size, ends, special)
        self._workers = MaskWorkerPool(self._vocabulary)

    def compile(
        self,
        output: StructuredOutput | None,
        use: ToolConfig,
        calls: ToolCallFormat | None,
        thinking: ReasoningState,
        drops_space: bool,
    ) -> CompiledGrammar:
        """Thoughts are free. Then comes free text or the structured output, or calls.

        `drops_space` says that the detokenizer will remove a space from the start of the answer.
        """
        rules = {"TEXT": r"/(.|\n)*/", "GAP": r"/[ \n]{1,2}/"}
        answers = [] if use.required else ["TEXT" if output is None else "GAP? value"]
        if output:
            rules |= _value_rules(output)
        if calls and use.allowed_tools:
            rules |= self._call_rules(use, calls)
            if output is None and not use.required:
                answers += [
                    f"{self._text_then(opener, rules)} calls" for opener in calls.start_tags
                ]
            else:
                answers += [f"GAP? {self._marker(opener)} calls" for opener in calls.start_tags]
        answer = after_thoughts = f"({' | '.join(answers)})"
        if output and output[0] != "json_schema":
            # Unlike JSON, these allow no white space that they do not ask for.
            answer = '" " value' if drops_space else "value"
        if thinking == "never":
            rules["start"] = answer
        else:
            rest = f"{self._text_then(THINK_END, rules)} {after_thoughts}"
            opened = f"{self._marker(THINK_START)} {rest} | {answer}"
            rules["start"] = rest if thinking == "already" else opened
        grammar = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
        if self._workers.pid != os.getpid():  # a fork must not use its parent's pipes
            self._workers = MaskWorkerPool(self._vocabulary)
        return CompiledGrammar(self._workers, grammar)

    def _call_rules(self, use: ToolConfig, calls: ToolCallFormat) -> dict[str, str]:
        rules, each = {}, []
        for index, tool in enumerate(use.allowed_tools):
            rules[f"arguments{index}"] = _arguments_rule(tool["function"])
            head = f'{{"name": "{tool["function"]["name"]}", "arguments": '
            each.append(f'{json.dumps(head)} arguments{index} "}}"')
        if calls.end_tag:
            one = f'"\\n" call "\\n" {self._marker(calls.end_tag)}'
            more = f'("\\n" {self._marker(calls.start_tags[0])} {one})*'
            listed = f"{one} {more * use.parallel}"
        else:
            more = '(", " call)*'
            listed = f'GAP? "[" call {more * use.parallel} "]"'
        return rules | {"call": " | ".join(each), "calls": listed}

    def _marker(self, text: str) -> str:
        token = self._tokenizer.token_to_id(text)
        is_special = token is not None and token < self._vocabulary.size
        return f"<[{token}]>" if is_special else json.dumps(text)

    def _text_then(self, marker: str, rules: dict[str, str]) -> str:
        """Free text up to a marker, whether that is its own token or is spelled out."""
        name, token = f"until{len(rules)}", self._marker(marker)
        rules[f"{name}[lazy]"] = f"TEXT {json.dumps(marker)}"
        return name if token.startswith('"') else f"({name} | TEXT {token})"


def _value_rules(output: StructuredOutput) -> dict[str, str]:
    """Rules, of which the one named `value` matches the structured output."""
    match output:
        case "json_schema", schema:
            return {"value": _json_rule(schema, ANSWER_LAYOUT)}
        case "regex", str(regex):
            check_regex(regex)
            if (len(regex) - len(regex.rstrip("\\"))) % 2:
                raise MoekitError("The regular expression ends in a lone backslash. Double it.")
            return {
                "value": f"/{llguidance.regex_to_lark(regex, use_ascii='d')}/" if regex else '""'
            }
        case "choice", [_, *_] as choices if all(isinstance(each, str) for each in choices):
            return {"value": "CHOICE", "CHOICE": " | ".join(map(json.dumps, choices))}
        case "grammar", str(grammar):
            return gbnf.to_lark_rules(grammar, start="value")
    name, value = output
    wanted = "a list of one or more strings" if name == "choice" else "a string"
    raise MoekitError(f"{name} is {value!r:.50}. Give {wanted}.")


def _arguments_rule(function: Tool) -> str:
    for key in function.keys() & ("input_schema", "inputSchema", "params", "arguments", "schema"):
        if function[key] and "parameters" not in function:
            raise MoekitError(
                f"The tool {function['name']} has a schema under {key}. Name that key parameters."
            )
    schema = function.get("parameters") or {"additionalProperties": False}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise MoekitError(
            f"The parameters of {function['name']} are not an object's schema. Correct them."
        )
    return _json_rule(
        {**schema, "type": "object"}, CALL_LAYOUT | {"lenient": not function.get("strict")}
    )


def _json_rule(schema: Any, options: Mapping[str, Any]) -> str:
    """`lenient` skips keywords that cannot be enforced, where otherwise they are refused."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise MoekitError(f"json_schema is {schema!r:.50}. Give a dict, or a Pydantic class.")
    try:
        rule = "%json " + json.dumps({**schema, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise MoekitError(f"The schema is not JSON: {error}. Correct it.") from error
    if not options.get("lenient"):
        check_keywords(schema)
    check_patterns(schema)
    return rule
