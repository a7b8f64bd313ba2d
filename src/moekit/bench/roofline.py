"""The roofline of a CPU: its peak memory bandwidth, multiply-add rate and disk bandwidth."""

import ctypes
import os
import time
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

NUM_ACCUMULATORS = 12
"""This many independent sums are enough to hide the latency of a dot-product instruction."""

READ_STREAM_COUNTS = (1, 2, 4)
"""Some cores read fastest from several addresses at once, so the best of these is reported."""

NUM_TRIALS = 7
DISK_SAMPLE_BYTES = 2**28
DISK_READ_BYTES = 2**22


class Roofline(NamedTuple):
    """The peak rates of a device, which bound the throughput of any model on it."""

    bytes_per_second: float
    products_per_second: float  # multiply-adds: int8 on a CPU, bf16 on a GPU
    paged_bytes_per_second: float | None = None  # the bandwidth to offloaded experts


def measure_cpu_roofline(num_threads: int) -> Roofline:
    """Time generated loops that do nothing but read memory, or nothing but multiply."""
    isa = jit.select_isa()
    module = ir.Module()
    _emit_dot_loop(module, isa)
    for num_streams in READ_STREAM_COUNTS:
        _emit_read_loop(module, num_streams)
    library = JitLibrary(compile_module(binding.parse_assembly(str(module))))
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)

    total_bytes = min(2**30, hardware.available_memory() // 2)
    bytes_per_thread = total_bytes // num_threads // 4096 * 4096
    memory = aligned_zeros((num_threads, bytes_per_thread), np.uint8)
    memory.fill(1)

    with ThreadPoolExecutor(num_threads) as pool:

        def best_time(name: str, count: int) -> float:
            function = signature(library[name])
            times = []
            for _ in range(NUM_TRIALS):
                start = time.perf_counter()
                list(pool.map(lambda row: function(row.ctypes.data, count), memory))
                times.append(time.perf_counter() - start)
            return min(times)

        read_seconds = min(best_time(f"read{n}", bytes_per_thread // n) for n in READ_STREAM_COUNTS)
        num_iterations = 10**7
        dot_seconds = best_time("dots", num_iterations)
    # Each 32-bit lane of a dot product multiplies four pairs of bytes.
    multiply_adds = num_threads * num_iterations * NUM_ACCUMULATORS * 4 * isa.lanes
    return Roofline(memory.size / read_seconds, multiply_adds / dot_seconds)


def measure_disk_bandwidth(path: Path | None = None) -> float:
    """Return the bytes a second of large direct reads, of `path` or a file in the disk cache."""
    if path is None:
        disk_cache.get_cache_dir().mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=disk_cache.get_cache_dir()) as file:
            file.write(np.random.default_rng(0).bytes(DISK_SAMPLE_BYTES))
            os.fsync(file.fileno())
            return measure_disk_bandwidth(Path(file.name))
    file_bytes = path.stat().st_size // SECTOR_SIZE * SECTOR_SIZE
    reader = AsyncFileReader[int](path, DISK_READ_BYTES)
    buffer = allocate_aligned(min(DISK_SAMPLE_BYTES, file_bytes))
    buffer.fill(0)
    offsets = range(0, len(buffer), DISK_READ_BYTES)
    rates = []
    for sector in np.linspace(0, file_bytes - len(buffer), NUM_TRIALS) // SECTOR_SIZE:
        start = time.perf_counter()
        for offset in offsets:
            target = buffer[offset : offset + DISK_READ_BYTES]
            reader.submit(offset, target, int(sector) * SECTOR_SIZE + offset)
        num_pending = len(offsets)
        while num_pending:
            num_pending -= len(reader.poll(wait=True))
        rates.append(len(buffer) / (time.perf_counter() - start))
    return median(rates)


def _emit_read_loop(module: ir.Module, num_streams: int) -> None:
    """Emit `read<num_streams>(memory, length)`, which reads that many regions side by side."""
    e = IrEmitter(module, f"read{num_streams}", POINTER, I64)
    line_type = Vector(I32, CACHE_LINE // 4)
    memory, length = e.arguments
    checksum = e.variable(line_type(None))
    with e.loop(length, CACHE_LINE) as offset:
        for stream in range(num_streams):
            line = e.at(e.at(memory, length, stream), offset)
            e.prefetch(line, 2048)
            e.store(e.xor(e.load(checksum), e.read(line_type, line)), checksum)
    e.write(e.load(checksum), memory)
    e.ret_void()


def _emit_dot_loop(module: ir.Module, isa: InstructionSet) -> None:
    """Emit `dots(memory, num_iterations)`, which runs int8 dot products on cached operands."""
    e = IrEmitter(module, "dots", POINTER, I64)
    vector_type = Vector(I32, isa.lanes)
    memory, num_iterations = e.arguments
    accumulators = [
        e.variable(e.read(vector_type, memory, CACHE_LINE * i)) for i in range(NUM_ACCUMULATORS)
    ]
    with e.loop(num_iterations) as iteration:
        # The operands must change, or LLVM would hoist the multiplication out of the loop.
        values = e.splat(e.read(I32, e.at(memory, e.and_(iteration, I64(255)), 4)), isa.lanes)
        for i, accumulator in enumerate(accumulators):
            weights = e.read(vector_type, memory, CACHE_LINE * i)
            e.store(isa.dot(e, e.load(accumulator), weights, values), accumulator)
    for i, accumulator in enumerate(accumulators):
        e.write(e.load(accumulator), memory, CACHE_LINE * i)
    e.ret_void()
