"""The exceptions that are meant for users."""

import json
from collections.abc import Iterator
from contextlib import contextmanager


class MoekitError(ValueError):
    """Input that moekit cannot use. The message is one line: the cause, then the remedy."""


class PromptTooLongError(MoekitError):
    pass


class SchemaError(MoekitError):
    """A schema that cannot be enforced, which may show only in the middle of an answer."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise MoekitError(f"This needs {error.name}. {_installing(extra)}") from error


def _installing(extra: str) -> str:
    """From wherever pip took this copy: a folder, a wheel or a git repository."""
    from importlib.metadata import distributions

    for package in distributions(name="moekit"):
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        if origin and not origin.get("dir_info", {}).get("editable"):
            url = origin["url"]
            if git := origin.get("vcs_info"):  # older pips want a host even for a folder
                url = f"{git['vcs']}+{url.replace(':///', '://localhost/')}@{git['commit_id']}"
            return f"Run: pip install 'moekit[{extra}] @ {url}'"
    return f"In moekit's folder, run: pip install '.[{extra}]'"
