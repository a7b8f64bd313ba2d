"""Checks for parts of a JSON schema that llguidance would ignore or take too long to enforce."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from moekit.errors import MoekitError

MAX_REGEX_LENGTH = 8192
"""A regular expression's cost is quadratic in its length, and may show only during decoding."""

SUBSCHEMA_KEYWORDS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
NAMED_SUBSCHEMA_KEYWORDS = {
    *("properties", "patternProperties", "dependentSchemas", "dependencies"),
    *("$defs", "definitions"),
}
VALUE_KEYWORDS = {
    *("type", "enum", "const", "format", "pattern", "required", "dependentRequired"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minProperties", "maxProperties"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("$schema", "$id", "id", "$ref", "$anchor", "$comment", "$vocabulary"),
    *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType"),
    # These are OpenAPI's, and Pydantic and other generators write them.
    *("discriminator", "nullable", "example", "externalDocs", "components"),
}
KEYWORDS = SUBSCHEMA_KEYWORDS | NAMED_SUBSCHEMA_KEYWORDS | VALUE_KEYWORDS


def check_keywords(schema: Mapping[str, Any]) -> None:
    """Refuse unknown keywords. JSON Schema ignores them, so a typo would constrain nothing."""
    if isinstance(schema.get("schema") or schema.get("json_schema"), Mapping):
        raise MoekitError(
            "The schema is inside a wrapper, as in OpenAI's response_format. "
            'Give only the object under "schema".'
        )
    for subschema in _iter_subschemas(schema):
        for key in map(str, subschema):
            if key not in KEYWORDS and not key.startswith("x-"):
                similar = get_close_matches(key[:50], KEYWORDS, 1)
                remedy = "Remove it"
                if similar:
                    remedy = f"Did you mean {similar[0]}? Otherwise remove it"
                raise MoekitError(
                    f"{key!r:.50} is not a keyword of JSON Schema, and would constrain nothing. "
                    f"{remedy}, or begin its name with x-."
                )


def check_patterns(schema: Mapping[str, Any]) -> None:
    """Check the `pattern` of every nested object, since a `$ref` can make any of them a schema."""
    for node in _iter_objects(schema):
        if isinstance(pattern := node.get("pattern"), str):
            check_regex(pattern)


def check_regex(regex: str) -> None:
    if len(regex) > MAX_REGEX_LENGTH:
        raise MoekitError(
            f"A regular expression has {len(regex):,} characters, and the limit is "
            f"{MAX_REGEX_LENGTH:,}. Shorten it, or list the alternatives as choice or enum."
        )


def _iter_subschemas(schema: Any) -> Iterator[Mapping[str, Any]]:
    pending = [schema]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, Mapping):
            yield node
            pending += [node[keyword] for keyword in node if keyword in SUBSCHEMA_KEYWORDS]
            named = [node[keyword] for keyword in node if keyword in NAMED_SUBSCHEMA_KEYWORDS]
            pending += [list(group.values()) for group in named if isinstance(group, Mapping)]


def _iter_objects(value: Any) -> Iterator[Mapping[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, Mapping):
            yield node
            pending += node.values()
