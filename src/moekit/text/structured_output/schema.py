"""Checks a JSON schema for what llguidance would pass over in silence, or take too long on."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from moekit.errors import MoekitError

LONGEST_REGEX = 8192
"""A regular expression's cost grows with the square of this, and may show only in mid-answer."""

HOLD_SCHEMAS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
HOLD_NAMED_SCHEMAS = {
    *("properties", "patternProperties", "dependentSchemas", "dependencies"),
    *("$defs", "definitions"),
}
HOLD_VALUES = {
    *("type", "enum", "const", "format", "pattern", "required", "dependentRequired"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("$schema", "$id", "id", "$ref", "$anchor", "$comment", "$vocabulary"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType"),
    # OpenAPI's, which Pydantic and other generators write.
    *("discriminator", "nullable", "example", "externalDocs", "components"),
}
KEYWORDS = HOLD_SCHEMAS | HOLD_NAMED_SCHEMAS | HOLD_VALUES


def check_keywords(schema: Mapping[str, Any]) -> None:
    """JSON Schema ignores a keyword that it does not know, so a slip would constrain nothing."""
    if isinstance(schema.get("schema") or schema.get("json_schema"), Mapping):
        raise MoekitError(
            "The schema is inside a wrapper, as in OpenAI's response_format. "
            'Give only the object under "schema".'
        )
    for subschema in _subschemas(schema):
        for key in map(str, subschema):
            if key not in KEYWORDS and not key.startswith("x-"):
                near = get_close_matches(key[:50], KEYWORDS, 1)
                remedy = f"Did you mean {near[0]}? Otherwise remove it" if near else "Remove it"
                raise MoekitError(
                    f"{key!r:.50} is not a keyword of JSON Schema, and would constrain nothing. "
                    f"{remedy}, or begin its name with x-."
                )


def check_patterns(schema: Mapping[str, Any]) -> None:
    """A `$ref` can make a schema of any object, so this looks at every one."""
    for each in _objects(schema):
        if isinstance(pattern := each.get("pattern"), str):
            check_regex(pattern)


def check_regex(regex: str) -> None:
    if len(regex) > LONGEST_REGEX:
        raise MoekitError(
            f"A regular expression has {len(regex):,} characters, and the limit is "
            f"{LONGEST_REGEX:,}. Shorten it, or list the alternatives as choice or enum."
        )


def _subschemas(schema: Any) -> Iterator[Mapping[str, Any]]:
    pending = [schema]
    while pending:
        if isinstance(each := pending.pop(), list):
            pending += each
        elif isinstance(each, Mapping):
            yield each
            pending += [each[keyword] for keyword in each if keyword in HOLD_SCHEMAS]
            named = [each[keyword] for keyword in each if keyword in HOLD_NAMED_SCHEMAS]
            pending += [list(group.values()) for group in named if isinstance(group, Mapping)]


def _objects(value: Any) -> Iterator[Mapping[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), list):
            pending += each
        elif isinstance(each, Mapping):
            yield each
            pending += each.values()
