"""Reads the fields of a config file, with errors that name the file and the field."""

from collections.abc import Container, Mapping
from typing import Any, NoReturn

from moekit.errors import MoekitError

JsonDict = dict[str, Any]


class ConfigReader:
    """Checks each value's type as it is read. A null field counts as an absent one."""

    def __init__(self, values: Mapping[str, Any], file: str) -> None:
        self._values = values
        self.file = file

    def get(self, name: str, value_type: type, default: Any = None) -> Any:
        """Return a field's value, or `default`. An integer is accepted as a float."""
        value = self._values.get(name)
        if value is None:
            return default
        is_int_for_float = value_type is float and type(value) is int
        if type(value) is not value_type and not is_int_for_float:
            raise MoekitError(
                f"{self.file}: {name} is {value!r}. Make it a JSON {value_type.__name__}."
            )
        return value_type(value)

    def get_nullable(self, name: str, value_type: type, default: Any) -> Any:
        """Read a field in which null has a meaning. `default` applies only if it is absent."""
        return self.get(name, value_type) if name in self._values else default

    def get_required(self, name: str, value_type: type = int) -> Any:
        if self._values.get(name) is None:
            raise MoekitError(f"{self.file} has no {name}. Add it, or restore the original file.")
        return self.get(name, value_type)

    def check_supported(self, supported_values: Mapping[str, Container[Any]]) -> None:
        """Check that each of these fields is absent, or has one of its supported values."""
        for name, values in supported_values.items():
            if self._values.get(name) is not None and self._values[name] not in values:
                self.raise_unsupported(name)

    def raise_unsupported(self, name: str) -> NoReturn:
        raise MoekitError(
            f"{self.file} sets {name} to {self._values[name]!r:.60}, which is not implemented. "
            "Use a checkpoint without it."
        )
