"""The compiled kernels and tiles, from the disk cache.

A first run loads the file that it has just written, so it runs the same code as every later one.
"""

import functools
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from moekit import console, disk_cache
from moekit.errors import MoekitError
from moekit.hardware import child_environment
from moekit.ops.cpu.compiler import HOST, Library, Target, object_code
from moekit.ops.cpu.tiles import tile_module
from moekit.ops.cpu.tiles.instruction_sets import INSTRUCTION_SETS, InstructionSet


def supported_forms(target: Target = HOST) -> list[InstructionSet]:
    """The instruction sets that a processor has, fastest first."""
    features = set(target.features.split(","))
    forms = INSTRUCTION_SETS.values()
    return [form for form in forms if all(f"+{name}" in features for name in form.features)]


def chosen_form() -> InstructionSet:
    forms = {form.name: form for form in supported_forms()}
    name = os.environ.get("MOEKIT_ISA") or next(iter(forms))
    if name not in forms:
        raise MoekitError(
            f"MOEKIT_ISA is {name!r}, which this processor cannot run. Use {' or '.join(forms)}."
        )
    return forms[name]


@functools.cache
def tiles(form: InstructionSet) -> Library:
    return _cached(f"tiles-{form.name}", lambda: object_code(tile_module(form)))


@functools.cache
def kernels() -> Library:
    names = "adapters", "attention", "cache", "products", "replay", "routing", "rows"
    return _cached("kernels", lambda: _compile_kernels([f"kernels.{name}" for name in names]))


@functools.cache
def training_kernels() -> Library:
    return _cached(
        "training-kernels",
        lambda: _compile_kernels(["training.attention", "training.narrow", "training.rows"]),
    )


def _compile_kernels(modules: list[str]) -> bytes:
    """In a process of its own, which spares this one Numba's memory and the user's settings."""
    console.note("Compiling the CPU kernels, once…")
    environment = {
        key: value for key, value in child_environment().items() if not key.startswith("NUMBA_")
    }
    environment["NUMBA_OPT"] = "0"  # the linked module is optimised instead
    with TemporaryDirectory() as folder:
        # Not through stdout, to which anything that Python imports may print.
        out = Path(folder, "kernels.o")
        command = [sys.executable, "-P", "-m", "moekit.ops.cpu.kernels.build", str(out)]
        command += [f"moekit.ops.cpu.{module}" for module in modules]
        result = subprocess.run(command, env=environment, capture_output=True, check=False)
        if result.returncode:
            raise RuntimeError(f"compiling the kernels failed:\n{result.stderr.decode()}")
        return out.read_bytes()


def _cached(name: str, compile_code: Callable[[], bytes]) -> Library:
    sources = disk_cache.source_code("ops/cpu/**/*.py", "ops/__init__.py", "weights/*.py")
    key = disk_cache.digest(sources, version("numba"), version("llvmlite"))
    # Machines that share a home folder each keep their own.
    name = f"{name}-{platform.machine()}-{disk_cache.digest(HOST)[:6]}"
    path = disk_cache.obtain(name, key, lambda path: path.write_bytes(compile_code()))
    return Library(path.read_bytes())
