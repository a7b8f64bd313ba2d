"""One rule for every command: an option that takes one value is not given two different ones."""

import argparse
from collections.abc import Sequence
from copy import copy
from typing import Any

from typer import TyperException
from typer.core import TyperCommand, TyperOption


class RepeatedOptionError(TyperException):
    """The values are not shown, since they may be keys."""

    exit_code = 2

    def __init__(self, option: str) -> None:
        super().__init__(f"{option} is given more than once, and takes one value. Keep one")


class StrictCommand(TyperCommand):
    """Click would keep an option's last value, and drop the others in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [copy(p) for p in self.params if isinstance(p, TyperOption) and not p.multiple]
        parser = self.make_parser(ctx)
        for option in single:
            option.multiple = True
            option.add_to_parser(parser, ctx)
        given, _, _ = parser.parse_args(list(args))
        for option in single:
            if len(set(given.get(str(option.name), ()))) > 1:
                raise RepeatedOptionError("/".join(option.opts + option.secondary_opts))
        return super().parse_args(ctx, args)


def reject_repeated_options(parser: argparse.ArgumentParser, args: Sequence[str]) -> None:
    """The same rule for another program's options. Those that gather their values may repeat."""
    counter = argparse.ArgumentParser(add_help=False)
    for action in parser._actions:
        counter.add_argument(*action.option_strings, action="append", nargs="*", dest=action.dest)
    given = vars(counter.parse_known_args(args)[0])
    for action in parser._actions:
        values = {tuple(value) for value in given[action.dest] or ()}
        if len(values) > 1 and isinstance(action, argparse._StoreAction):
            raise RepeatedOptionError(action.option_strings[0])
