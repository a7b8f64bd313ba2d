"""Options that several commands share, and the means to declare a group of them once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from inspect import Parameter
from typing import Annotated, Any

from typer import Option

Command = Callable[..., None]

JsonFlag = Annotated[bool, Option("--json", help="Print the result as JSON.")]
OverwriteFlag = Annotated[
    bool, Option("--overwrite", help="Replace an output file that already exists.")
]
SystemOption = Annotated[
    str | None, Option(help="Start the conversation with this system message.")
]
ColumnsOption = Annotated[
    list[str] | None,
    Option(
        "--columns",
        help="Map the dataset's columns to fields, as in "
        "--columns prompt=title,body --columns completion=label. The fields are prompt, "
        "completion, text, messages, chosen, rejected, system, history and tools.",
        metavar="FIELD=NAME,…",
        show_default=False,
    ),
]
IgnoreColumnsOption = Annotated[
    list[str] | None,
    Option(
        help="Ignore these columns of the dataset. messages.NAME ignores a key of each message.",
        metavar="NAME,…",
        show_default=False,
    ),
]


def option_group(
    name: str, group: type[Any], *, exclude: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command one option for each field of the dataclass `group`.

    The command receives them together, as an instance of `group` in its parameter `name`. Fields
    in `exclude` get no option, and keep their defaults.
    """
    options = [
        Parameter(field.name, Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in dataclasses.fields(group)
        if field.name not in exclude
    ]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            values[name] = group(**{option.name: values.pop(option.name) for option in options})
            command(**values)

        parameters: list[Parameter] = []
        for parameter in inspect.signature(command).parameters.values():
            if parameter.name == name:
                parameters += options
            else:
                parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
        set_signature(wrapper, parameters)
        return wrapper

    return decorate


def set_signature(command: Command, parameters: Sequence[Parameter]) -> None:
    """Set the signature and the type hints from which Typer builds a command's options."""
    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
