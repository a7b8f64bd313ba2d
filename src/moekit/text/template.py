"""Rendering a checkpoint's Jinja chat template in a sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import meta
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moekit.errors import MoekitError


class ChatTemplate:
    """A Jinja chat template, with default values for its variables.

    The date is fixed at `now`, so the start of a conversation renders the same in every turn.
    """

    def __init__(self, source: str, defaults: Mapping[str, Any], now: datetime) -> None:
        self.source = source
        self._defaults = defaults
        self._now = now

    def render(self, /, **variables: Any) -> str:
        try:
            return self._compiled.render({**self._defaults, **variables})
        except jinja2.TemplateSyntaxError as error:
            raise _syntax_error(error) from error
        except Exception as error:  # A template is a program, and may raise anything.
            raise MoekitError(
                f"The model's chat template refused this conversation: {error}. "
                "Check the roles, their order and the template's options."
            ) from error

    @cached_property
    def variable_names(self) -> set[str]:
        """The variables that the template reads but does not define."""
        try:
            return meta.find_undeclared_variables(self._environment.parse(self.source))
        except jinja2.TemplateSyntaxError as error:
            raise _syntax_error(error) from error

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return self._environment.from_string(self.source)

    @cached_property
    def _environment(self) -> jinja2.Environment:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTagExtension],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = self._now.strftime
        return environment


class _GenerationTagExtension(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _syntax_error(error: jinja2.TemplateSyntaxError) -> MoekitError:
    return MoekitError(
        f"The model's chat template is not valid Jinja: {error} Correct or replace it."
    )


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
