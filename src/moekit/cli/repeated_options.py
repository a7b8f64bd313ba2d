"""Rejects a single-valued option that is given twice with different values."""

import argparse
from collections.abc import Sequence
from copy import copy
from typing import Any

from typer import TyperException
from typer.core import TyperCommand, TyperOption


class RepeatedOptionError(TyperException):
    """A usage error that names the option but not its values, which may be API keys."""

    exit_code = 2

    def __init__(self, option: str) -> None:
        super().__init__(f"{option} is given more than once, and takes one value. Keep one")


class StrictCommand(TyperCommand):
    """A command that rejects repeated options, where Click would silently keep the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # Parse once with every option repeatable, to see all the values that each was given.
        single_valued = [
            copy(param)
            for param in self.params
            if isinstance(param, TyperOption) and not param.multiple
        ]
        parser = self.make_parser(ctx)
        for option in single_valued:
            option.multiple = True
            option.add_to_parser(parser, ctx)
        given, _, _ = parser.parse_args(list(args))
        for option in single_valued:
            if len(set(given.get(str(option.name), ()))) > 1:
                raise RepeatedOptionError("/".join(option.opts + option.secondary_opts))
        return super().parse_args(ctx, args)


def reject_repeated_options(parser: argparse.ArgumentParser, args: Sequence[str]) -> None:
    """Apply the same check to an argparse parser. Options that accumulate values may repeat."""
    collector = argparse.ArgumentParser(add_help=False)
    for action in parser._actions:
        collector.add_argument(*action.option_strings, action="append", nargs="*", dest=action.dest)
    given = vars(collector.parse_known_args(args)[0])
    for action in parser._actions:
        values = {tuple(value) for value in given[action.dest] or ()}
        if len(values) > 1 and isinstance(action, argparse._StoreAction):
            raise RepeatedOptionError(action.option_strings[0])
