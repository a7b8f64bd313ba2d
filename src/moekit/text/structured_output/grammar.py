"""Compiling a request's structured output and tool calls into one llguidance grammar."""

import json
import os
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import llguidance

from moekit.errors import MoekitError
from moekit.text.parsers import (
    DEFAULT_OUTPUT_FORMAT,
    HERMES_TOOL_FORMAT,
    OutputFormat,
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

OUTPUT_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,64}"}
"""Indentation is allowed, as a model writes worse JSON without it. It is bounded, as an unsure
model would fill the context with white space."""

TOOL_CALL_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}

StructuredOutput = tuple[str, Any]
"""An option's name (`json_schema`, `regex`, `choice` or `grammar`) and its value."""

Rules = dict[str, str]
"""The bodies of Lark rules, by name."""


class GuidanceTokenizer:
    """Our tokenizer, with the interface that `llguidance.TokenizerWrapper` expects."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_ids: list[int], tags: Collection[str]
    ) -> None:
        self._tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.eos_ids = eos_ids
        self.eos_token_id = eos_ids[0]
        # Marking a tag's token as special keeps it out of free text and out of JSON strings.
        special_ids = {*tokenizer.special_ids, *map(tokenizer.token_to_id, tags), *eos_ids}
        self.special_token_ids = sorted(i for i in special_ids if i is not None and i < vocab_size)
        self._inside_tag = re.compile(
            "|".join(f"(?<={re.escape(tag[0])})(?={re.escape(tag[1:])})" for tag in tags)
        )

    @cached_property
    def tokens(self) -> list[bytes]:
        return [self._tokenizer.token_bytes(token) for token in range(self.vocab_size)]

    def __call__(self, text: bytes) -> list[int]:
        """Encode text that the grammar forces, splitting tags so that none becomes its token."""
        pieces = self._inside_tag.split(text.decode())
        return [token for piece in pieces for token in self._tokenizer.encode_continuation(piece)]


class GrammarCompiler:
    """Compiles the grammars of constrained decoding for one model, and owns their mask workers."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        eos_ids: Collection[int],
        output_format: OutputFormat = DEFAULT_OUTPUT_FORMAT,
    ) -> None:
        eos_ids = sorted(token for token in eos_ids if 0 <= token < vocab_size)
        if not eos_ids:
            raise MoekitError(
                "Schemas and tools need an EOS token. Set eos_token_id in config.json."
            )
        self._tokenizer = tokenizer
        self._output_format = output_format
        # These tags can be tokens that the tokenizer does not count as special.
        tags = (*output_format.reasoning_tags, *HERMES_TOOL_FORMAT.tags)
        self._guidance_tokenizer = GuidanceTokenizer(tokenizer, vocab_size, eos_ids, tags)
        self._workers = MaskWorkerPool(self._guidance_tokenizer)

    def compile(
        self,
        output: StructuredOutput | None,
        tool_config: ToolConfig,
        tool_call_format: ToolCallFormat | None,
        reasoning_state: ReasoningState,
        strip_leading_space: bool,
    ) -> CompiledGrammar:
        """Compile the grammar of one request.

        Reasoning is unconstrained. It is followed by free text, the structured output or tool
        calls. `strip_leading_space` says that the detokenizer will strip a space from the start
        of the completion.
        """
        rules = {"TEXT": r"/(.|\n)*/", "GAP": r"/[ \n]{1,2}/"}
        alternatives = []
        if not tool_config.required:
            alternatives.append("TEXT" if output is None else "GAP? value")
        if output:
            rules |= _build_value_rules(output)
        if tool_call_format and tool_config.allowed_tools:
            rules |= self._build_tool_call_rules(tool_config, tool_call_format)
            for tag in tool_call_format.start_tags:
                if output is None and not tool_config.required:
                    alternatives.append(f"{self._text_until(tag, rules)} calls")
                else:
                    alternatives.append(f"GAP? {self._tag(tag)} calls")

        content = after_reasoning = f"({' | '.join(alternatives)})"
        match output:
            case "regex" | "choice" | "grammar", _:
                # Unlike JSON, these allow no white space that they do not ask for.
                content = '" " value' if strip_leading_space else "value"
        if reasoning_state == "never":
            rules["start"] = content
        else:
            reasoning = self._text_until(self._output_format.reasoning_end_tag, rules)
            rules["start"] = f"{reasoning} {after_reasoning}"
            if reasoning_state == "maybe":
                start_tag = self._tag(self._output_format.reasoning_start_tag)
                rules["start"] = f"{start_tag} {rules['start']} | {content}"

        if self._workers.pid != os.getpid():  # A forked process must not use its parent's pipes.
            self._workers = MaskWorkerPool(self._guidance_tokenizer)
        grammar = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
        return CompiledGrammar(self._workers, grammar)

    def _build_tool_call_rules(self, config: ToolConfig, call_format: ToolCallFormat) -> Rules:
        """Return rules, of which `calls` matches everything after the first start tag."""
        rules = {}
        alternatives = []
        for index, tool in enumerate(config.allowed_tools):
            rules[f"arguments{index}"] = _build_arguments_rule(tool["function"])
            prefix = f'{{"name": "{tool["function"]["name"]}", "arguments": '
            alternatives.append(f'{json.dumps(prefix)} arguments{index} "}}"')
        rules["call"] = " | ".join(alternatives)
        if call_format.end_tag:
            one = f'"\\n" call "\\n" {self._tag(call_format.end_tag)}'
            more = f'("\\n" {self._tag(call_format.start_tag)} {one})*' if config.parallel else ""
            rules["calls"] = f"{one} {more}"
        else:
            more = '(", " call)*' if config.parallel else ""
            rules["calls"] = f'GAP? "[" call {more} "]"'
        return rules

    def _tag(self, tag: str) -> str:
        """Return the expression for a tag: its token if the model has one, or else its text."""
        token = self._tokenizer.token_to_id(tag)
        has_token = token is not None and token < self._guidance_tokenizer.vocab_size
        return f"<[{token}]>" if has_token else json.dumps(tag)

    def _text_until(self, tag: str, rules: Rules) -> str:
        """Return the expression for free text that ends in a tag, as a token or spelled out.

        This adds the rule that the expression refers to.
        """
        name = f"until{len(rules)}"
        rules[f"{name}[lazy]"] = f"TEXT {json.dumps(tag)}"
        expression = self._tag(tag)
        return name if expression.startswith('"') else f"({name} | TEXT {expression})"


def _build_value_rules(output: StructuredOutput) -> Rules:
    """Return rules, of which `value` matches the structured output."""
    match output:
        case "json_schema", schema:
            return {"value": _build_json_rule(schema, OUTPUT_JSON_OPTIONS)}
        case "regex", str(regex):
            check_regex(regex)
            if (len(regex) - len(regex.rstrip("\\"))) % 2:
                raise MoekitError("The regular expression ends in a lone backslash. Double it.")
            if not regex:
                return {"value": '""'}
            return {"value": f"/{llguidance.regex_to_lark(regex, use_ascii='d')}/"}
        case "choice", [_, *_] as choices if all(isinstance(each, str) for each in choices):
            return {"value": "CHOICE", "CHOICE": " | ".join(map(json.dumps, choices))}
        case "grammar", str(grammar):
            return gbnf.to_lark_rules(grammar, start="value")
    name, value = output
    expected = "a list of one or more strings" if name == "choice" else "a string"
    raise MoekitError(f"{name} is {value!r:.50}. Give {expected}.")


def _build_arguments_rule(function: Tool) -> str:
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
    options = TOOL_CALL_JSON_OPTIONS | {"lenient": not function.get("strict")}
    return _build_json_rule({**schema, "type": "object"}, options)


def _build_json_rule(schema: Any, options: Mapping[str, Any]) -> str:
    """Return the rule for a JSON schema or a Pydantic class.

    Keywords that cannot be enforced are refused, or skipped if the option `lenient` is set.
    """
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
