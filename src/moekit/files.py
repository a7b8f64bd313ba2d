"""Reading the small files that describe a model."""

import json
from pathlib import Path
from typing import Any

from moekit.errors import MoekitError


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if the file does not exist."""
    if not path.exists():
        return {}
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise MoekitError(f"{path} is not JSON ({error}). Correct or replace it.") from error
    if not isinstance(fields, dict):
        raise MoekitError(f"{path} does not hold a JSON object. Correct or replace it.")
    return fields
