"""`moekit cache`: lists or clears the disk cache."""

from typing import Annotated

from typer import Option

from moekit.cli.formatting import print_columns, print_json
from moekit.cli.options import JsonFlag
from moekit.utils.console import format_bytes


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete every entry.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List or clear the disk cache of packed weights and compiled kernels.

    A deleted entry is rebuilt when it is next needed. Set MOEKIT_CACHE to use another folder.
    """
    from moekit.utils import disk_cache

    folder = disk_cache.get_cache_dir()
    entries = [
        (disk_cache.parse_entry_name(path), path.stat().st_size)
        for path in disk_cache.list_entries()
    ]
    total_bytes = sum(size for _, size in entries)
    if clear:
        disk_cache.clear()
    if as_json:
        listing = [{"name": name, "bytes": size} for name, size in entries]
        print_json(
            {"folder": str(folder), "entries": listing, "bytes": total_bytes, "cleared": clear}
        )
        return
    rows = [(format_bytes(size), name) for name, size in entries]
    rows.append((format_bytes(total_bytes), f"{'cleared from' if clear else 'in'} {folder}"))
    print_columns(rows, ["right", "left"])
