"""Reading a file of settings."""

from collections.abc import Container, Mapping
from typing import Any

from moekit.errors import MoekitError

JsonDict = dict[str, Any]


class ConfigReader:
    """A config file whose values are checked as they are read. Null is the same as absent."""

    def __init__(self, values: Mapping[str, Any], file: str) -> None:
        self._values, self.file = values, file

    def get(self, name: str, kind: type, default: Any = None) -> Any:
        value = self._values.get(name)
        if value is None:
            return default
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise MoekitError(f"{self.file}: {name} is {value!r}. Make it a JSON {kind.__name__}.")
        return kind(value)

    def get_nullable(self, name: str, kind: type, default: Any) -> Any:
        """For the few fields where null has a meaning of its own."""
        return self.get(name, kind) if name in self._values else default

    def get_required(self, name: str, kind: type = int) -> Any:
        if self._values.get(name) is None:
            raise MoekitError(f"{self.file} has no {name}. Add it, or restore the original file.")
        return self.get(name, kind)

    def check_supported(self, implemented: Mapping[str, Container[Any]]) -> None:
        """That each of these fields is absent, or has one of its values."""
        for name, values in implemented.items():
            if self._values.get(name) is not None and self._values[name] not in values:
                self.raise_unsupported(name)

    def raise_unsupported(self, name: str) -> None:
        value = f"{self._values[name]!r:.60}"
        raise MoekitError(
            f"{self.file} sets {name} to {value}, which is not implemented. "
            "Use a checkpoint without it."
        )
