import json
from typing import Annotated

import typer

from moekit.cli import options as o
from moekit.utils.console import format_bytes


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete them all.")] = False,
    as_json: o.Json = False,
) -> None:
    """List or clear the packed weights and compiled kernels, which are remade when needed."""
    from moekit.utils import disk_cache

    files = [
        (disk_cache.parse_entry_name(path), path.stat().st_size)
        for path in disk_cache.list_entries()
    ]
    total, folder = sum(count for _, count in files), disk_cache.get_cache_dir()
    if clear:
        disk_cache.clear()
    if as_json:
        entries = [{"name": name, "bytes": count} for name, count in files]
        print(
            json.dumps(
                {"folder": str(folder), "entries": entries, "bytes": total, "cleared": clear}
            )
        )
        return
    for name, count in files:
        print(f"{format_bytes(count):>10}  {name}")
    print(f"{format_bytes(total):>10}  {'cleared from' if clear else 'in'} {folder}")
