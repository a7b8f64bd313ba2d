"""Selects the instruction set, and JIT-compiles the kernels and microkernels into the disk cache.

A first run loads the file that it has just written, so it runs the same code as every later one.
"""

import functools
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from moekit.backends.cpu.llvm import HOST_TARGET, CpuTarget, JitLibrary, compile_module
from moekit.backends.cpu.microkernels import build_microkernel_module
from moekit.backends.cpu.microkernels.isa import INSTRUCTION_SETS, InstructionSet
from moekit.errors import MoekitError
from moekit.utils import disk_cache
from moekit.utils.hardware import child_environment

logger = logging.getLogger(__name__)

KERNEL_MODULES = "attention", "kv_cache", "lora", "matmul", "mla", "replay", "routing", "rowwise"
TRAINING_KERNEL_MODULES = "attention", "lora", "rowwise"


def supported_isas(target: CpuTarget = HOST_TARGET) -> list[InstructionSet]:
    """Return the instruction sets that a processor has, fastest first."""
    features = set(target.features.split(","))
    isas = INSTRUCTION_SETS.values()
    return [isa for isa in isas if all(f"+{name}" in features for name in isa.features)]


def select_isa() -> InstructionSet:
    """Return the instruction set that `MOEKIT_ISA` names, or else the fastest."""
    isas = {isa.name: isa for isa in supported_isas()}
    name = os.environ.get("MOEKIT_ISA") or next(iter(isas))
    if name not in isas:
        raise MoekitError(
            f"MOEKIT_ISA is {name!r}, which this processor cannot run. Use {' or '.join(isas)}."
        )
    return isas[name]


@functools.cache
def load_microkernels(isa: InstructionSet) -> JitLibrary:
    return _load_or_compile(
        f"microkernels-{isa.name}", lambda: compile_module(build_microkernel_module(isa))
    )


@functools.cache
def load_kernels() -> JitLibrary:
    return _load_or_compile("kernels", lambda: _compile_kernels("kernels", KERNEL_MODULES))


@functools.cache
def load_training_kernels() -> JitLibrary:
    return _load_or_compile(
        "training-kernels", lambda: _compile_kernels("train", TRAINING_KERNEL_MODULES)
    )


def _compile_kernels(package: str, modules: tuple[str, ...]) -> bytes:
    """Compile in a subprocess, which keeps Numba's memory and the user's Numba settings out."""
    logger.info("Compiling the CPU kernels, once…")
    environment = {
        key: value for key, value in child_environment().items() if not key.startswith("NUMBA_")
    }
    environment["NUMBA_OPT"] = "0"  # The linked module is optimised instead.
    with TemporaryDirectory() as folder:
        # The code comes back in a file, because any imported module might print to stdout.
        out = Path(folder, "kernels.o")
        command = [sys.executable, "-P", "-m", "moekit.backends.cpu.kernels.build", str(out)]
        command += [f"moekit.backends.cpu.{package}.{module}" for module in modules]
        result = subprocess.run(command, env=environment, capture_output=True, check=False)
        if result.returncode:
            raise RuntimeError(f"compiling the kernels failed:\n{result.stderr.decode()}")
        return out.read_bytes()


def _load_or_compile(name: str, compile_code: Callable[[], bytes]) -> JitLibrary:
    sources = disk_cache.read_package_sources(
        "backends/cpu/**/*.py", "ops/__init__.py", "quant/*.py"
    )
    key = disk_cache.hash_key(sources, version("numba"), version("llvmlite"))
    # Different processors that share a home folder each keep their own entry.
    name = f"{name}-{platform.machine()}-{disk_cache.hash_key(HOST_TARGET)[:6]}"
    path = disk_cache.get_or_create(name, key, lambda path: path.write_bytes(compile_code()))
    return JitLibrary(path.read_bytes())
