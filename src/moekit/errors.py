"""The exceptions that are meant for users."""

from collections.abc import Iterator
from contextlib import contextmanager


class MoekitError(ValueError):
    """Input that moekit cannot use. The message is one line: the cause, then the remedy."""


class PromptTooLong(MoekitError):
    pass


class SchemaError(MoekitError):
    """A schema that cannot be enforced, which may show only in the middle of an answer."""


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MoekitError(
            f"This needs {error.name}. In moekit's folder, run: pip install '.[{extra}]'"
        ) from error
