"""The exceptions that moekit raises for users to read and act on."""

import json
from collections.abc import Iterator
from contextlib import contextmanager


class MoekitError(ValueError):
    """Input that moekit cannot use. The message is one line: the cause, then the remedy."""


class PromptTooLongError(MoekitError):
    """A prompt does not fit in the model's context."""


class SchemaError(MoekitError):
    """A structured output cannot be enforced, which may show only partway through generation."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Report a failed import in this block as a missing extra, with the command to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MoekitError(f"This needs {error.name}. {_build_install_hint(extra)}") from error


def _build_install_hint(extra: str) -> str:
    """Say how to install an extra from moekit's own source: a folder, a wheel or a repository."""
    from importlib.metadata import distributions

    for package in distributions(name="moekit"):
        direct_url = json.loads(package.read_text("direct_url.json") or "{}")
        if direct_url and not direct_url.get("dir_info", {}).get("editable"):
            url = direct_url["url"]
            if vcs_info := direct_url.get("vcs_info"):
                url = url.replace(":///", "://localhost/")  # older pips need a host
                url = f"{vcs_info['vcs']}+{url}@{vcs_info['commit_id']}"
            return f"Run: pip install 'moekit[{extra}] @ {url}'"
    return f"In moekit's folder, run: pip install '.[{extra}]'"
