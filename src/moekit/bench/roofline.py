"""How fast this machine reads and multiplies bytes, with nothing else in the loop."""

import ctypes
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import numpy as np
from llvmlite import binding, ir

from moekit.backends.cpu import jit
from moekit.backends.cpu.buffers import aligned_zeros
from moekit.backends.cpu.layout import CACHE_LINE
from moekit.backends.cpu.llvm import JitLibrary, compile_module
from moekit.backends.cpu.microkernels.emitter import I32, I64, POINTER, IrEmitter, Vector
from moekit.backends.cpu.microkernels.isa import InstructionSet
from moekit.backends.offload.disk import SECTOR_SIZE, AsyncFileReader, allocate_aligned
from moekit.utils import disk_cache, hardware

CHAINS = 12
"""Independent sums, enough to hide a dot product's latency."""
STREAMS = (1, 2, 4)
"""Some cores read fastest from several places at once. The best of these counts."""

DISK_SAMPLE, DISK_PIECE = 2**28, 2**22


class Roofline(NamedTuple):
    bytes_per_second: float
    products_per_second: float  # multiply-adds: int8 on a CPU, bf16 on a GPU
    paged_bytes_per_second: float | None = None  # from where paged experts wait


def measure_cpu_roofline(threads: int) -> Roofline:
    form, module = jit.select_isa(), ir.Module()
    _emit_dots(module, form)
    for streams in STREAMS:
        _emit_read(module, form, streams)
    library = JitLibrary(compile_module(binding.parse_assembly(str(module))))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)

    share = min(2**30, hardware.available_memory() // 2) // threads // 4096 * 4096
    memory = aligned_zeros((threads, share), np.uint8)
    memory.fill(1)

    with ThreadPoolExecutor(threads) as pool:

        def fastest(function: Callable[[int, int], None], count: int) -> float:
            times = []
            for _ in range(7):
                start = time.perf_counter()
                list(pool.map(lambda part: function(part.ctypes.data, count), memory))
                times.append(time.perf_counter() - start)
            return min(times)

        read = min(fastest(signature(library[f"read{n}"]), share // n) for n in STREAMS)
        rounds = 10**7
        dots = fastest(signature(library["dots"]), rounds)
    return Roofline(memory.size / read, threads * rounds * CHAINS * 4 * form.lanes / dots)


def measure_disk_bandwidth(path: Path | None = None) -> float:
    """Bytes a second in large direct reads, of this file or of a new one in the disk cache."""
    if path is None:
        disk_cache.get_cache_dir().mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=disk_cache.get_cache_dir()) as file:
            file.write(np.random.default_rng(0).bytes(DISK_SAMPLE))
            os.fsync(file.fileno())
            return measure_disk_bandwidth(Path(file.name))
    size, reader, rates = (
        path.stat().st_size // SECTOR_SIZE * SECTOR_SIZE,
        AsyncFileReader[int](path, DISK_PIECE),
        [],
    )
    buffer = allocate_aligned(min(DISK_SAMPLE, size))
    buffer.fill(0)
    for sector in np.linspace(0, size - len(buffer), 7) // SECTOR_SIZE:
        start, pieces = time.perf_counter(), range(0, len(buffer), DISK_PIECE)
        for piece in pieces:
            reader.submit(piece, buffer[piece:][:DISK_PIECE], int(sector) * SECTOR_SIZE + piece)
        left = len(pieces)
        while left:
            left -= len(reader.poll(wait=True))
        rates.append(len(buffer) / (time.perf_counter() - start))
    return median(rates)


def _emit_read(module: ir.Module, form: InstructionSet, streams: int) -> None:
    e, words = IrEmitter(module, f"read{streams}", POINTER, I64), Vector(I32, CACHE_LINE // 4)
    memory, length = e.arguments
    total = e.variable(words(None))
    with e.loop(length, CACHE_LINE) as offset:
        for stream in range(streams):
            line = e.at(e.at(memory, length, stream), offset)
            e.prefetch(line, 2048)
            e.store(e.xor(e.load(total), e.read(words, line)), total)
    e.write(e.load(total), memory)
    e.ret_void()


def _emit_dots(module: ir.Module, form: InstructionSet) -> None:
    e, words = IrEmitter(module, "dots", POINTER, I64), Vector(I32, form.lanes)
    memory, rounds = e.arguments
    totals = [e.variable(e.read(words, memory, CACHE_LINE * chain)) for chain in range(CHAINS)]
    with e.loop(rounds) as index:
        # Operands that change, or LLVM would multiply once.
        values = e.splat(e.read(I32, e.at(memory, e.and_(index, I64(255)), 4)), form.lanes)
        for chain, total in enumerate(totals):
            weights = e.read(words, memory, CACHE_LINE * chain)
            e.store(form.dot(e, e.load(total), weights, values), total)
    for chain, total in enumerate(totals):
        e.write(e.load(total), memory, CACHE_LINE * chain)
    e.ret_void()
