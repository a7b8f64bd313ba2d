"""Checks each instruction set's microkernels against integer arithmetic in NumPy."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from isas import RUNNABLE, get_microkernels
from llvmlite import binding
from packing import pack, unpack

from moekit.backends.cpu.buffers import aligned_zeros
from moekit.backends.cpu.jit import supported_isas
from moekit.backends.cpu.layout import ACT_BLOCK_BYTES, block_plane_bytes, block_scale_bytes
from moekit.backends.cpu.llvm import CpuTarget, compile_module, optimize_module
from moekit.backends.cpu.microkernels import build_microkernel_module
from moekit.backends.cpu.microkernels.isa import INSTRUCTION_SETS
from moekit.quant.formats import BLOCK_FORMATS

GRAVITON = "aarch64-unknown-linux-gnu", "generic", "+aes,+crc,+fp-armv8,+lse,+neon,+sha2"
"""llvmlite reports Graviton without its dot product, which a generic CPU does not imply either."""
ARM = CpuTarget.from_features(*GRAVITON, {"ASIMD": True, "ASIMDDP": True})
NUM_BLOCKS = 3
NUM_K_STEPS = 10
MAX_ROWS = 13
OUT_STRIDE = 40
WRITE_AND_EXIT = """
.global finish
finish:
    mov x2, x1; mov x1, x0; mov x0, 1; mov x8, 64; svc 0
    mov x0, 0; mov x8, 93; svc 0
"""


class Address(int):
    """An offset into a script's memory."""


class Script:
    """Lists calls of every microkernel at every tile height, and checks the results.

    All operands are in one block of memory, so that the same calls can run under an emulator.
    """

    def __init__(self):
        self.memory = aligned_zeros(2**19, np.uint8)
        self.calls = []
        self._num_used = 0
        self._random = np.random.default_rng(0)
        self._matmuls = []
        self._int16_matmuls = []

        self._x = x = self._random.standard_normal((MAX_ROWS, 32 * NUM_BLOCKS), np.float32)
        # These inputs come nearest to overflowing a 16-bit sum.
        for row, pattern in enumerate([[1], [-1], [1, -1], [0], [1, 0, 0, 0]]):
            x[row] = np.resize(pattern, x.shape[1])
        for quant_type in BLOCK_FORMATS:
            self._add_matmuls(quant_type)
        for num_rows in range(1, MAX_ROWS + 1):
            self._add_int16_matmul(num_rows)

    def _add_matmuls(self, quant_type):
        values = self._random.standard_normal((32, 32 * NUM_BLOCKS), np.float32)
        values[:5] = self._x[:5]
        values[5:10] = -self._x[:5]
        values[10] *= 1e-5  # This row's float16 scale is subnormal.
        weight = pack(values, quant_type)
        # Two rows get the highest and lowest codes that a file can hold.
        _, codes = weight.scales_and_codes()
        codes.reshape(-1, 32, 4)[:, 11:13] = [[255], [0]]

        scales = self._store(weight.data)
        first_plane = Address(scales + block_scale_bytes(quant_type) * NUM_BLOCKS)
        panel = scales, first_plane, block_plane_bytes(quant_type) * NUM_BLOCKS
        quantized = self._store(np.zeros((MAX_ROWS, NUM_BLOCKS, ACT_BLOCK_BYTES), np.uint8))
        quantize = f"quantize_for_{weight.bits}bit"
        self.calls.append((quantize, self._store(self._x), quantized, MAX_ROWS * NUM_BLOCKS))
        for num_rows in range(1, MAX_ROWS + 1):
            input_rows = self._random.permutation(MAX_ROWS)[:num_rows]
            out = self._store(np.zeros((num_rows, OUT_STRIDE), np.float32))
            inputs = quantized, self._store(input_rows), num_rows, NUM_BLOCKS
            self.calls.append((f"matmul_{quant_type}", *panel, *inputs, out, OUT_STRIDE))
            self._matmuls.append((unpack(weight), quantized, input_rows, out))

    def _add_int16_matmul(self, num_rows):
        panel = self._random.integers(-4095, 4096, (NUM_K_STEPS, 32, 2), np.int16)
        x = self._random.integers(-9000, 9000, (num_rows, NUM_K_STEPS, 2), np.int16)
        initial = self._random.integers(-99, 99, (num_rows, 32), np.int32)
        accumulate = num_rows % 2
        out = self._store(initial)
        prefetch_ptrs = self._store(np.zeros(4, np.int64))
        inputs = self._store(panel), NUM_K_STEPS, self._store(x), 2 * NUM_K_STEPS, num_rows
        self.calls.append(("matmul_int16", *inputs, out, 32, accumulate, prefetch_ptrs))
        expected = np.einsum("rsp,scp->rc", x, panel, dtype=np.int64) + accumulate * initial
        self._int16_matmuls.append((out, expected))

    def _store(self, array):
        start = self._num_used
        self._num_used += array.nbytes + -array.nbytes % 64
        self.memory[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        return Address(start)

    def check(self, memory):
        def read(address, dtype, *shape):
            return memory[address:].view(dtype)[: np.prod(shape)].reshape(shape)

        exact = self._x.reshape(MAX_ROWS, NUM_BLOCKS, 32)
        for weight, quantized, input_rows, out in self._matmuls:
            blocks = read(quantized, np.uint8, MAX_ROWS, NUM_BLOCKS, ACT_BLOCK_BYTES)
            scales = blocks[..., 32:36].view(np.float32).astype(np.float64)
            dequantized = blocks[..., :32].view(np.int8) * scales
            assert (np.abs(dequantized - exact) <= 0.501 * scales).all()
            assert (scales <= np.abs(exact).max(-1, keepdims=True) / 31 + 1e-29).all()
            x = dequantized.reshape(MAX_ROWS, -1)[input_rows]
            actual = read(out, np.float32, len(input_rows), OUT_STRIDE)
            error = np.abs(actual[:, :32] - x @ weight.T)
            assert (error <= 1e-6 * (np.abs(x) @ np.abs(weight).T)).all()
            assert not actual[:, 32:].any()
        for out, expected in self._int16_matmuls:
            assert np.array_equal(read(out, np.int32, *expected.shape), expected)


@pytest.mark.parametrize("name", RUNNABLE)
def test_microkernels(name):
    script = Script()
    microkernels = get_microkernels(name)
    base = script.memory.ctypes.data
    for symbol, *arguments in script.calls:
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(microkernels[symbol])
        function(*(base + value if isinstance(value, Address) else value for value in arguments))
    script.check(script.memory)


@pytest.mark.parametrize(
    ("name", "target", "instructions"),
    [
        ("arm-dot", ARM, ["sdot"]),
        (
            "avx512-vnni",
            CpuTarget("x86_64-linux-gnu", "cascadelake", ""),
            ["vpdpbusd", "vpdpwssd", "zmm31"],
        ),
        ("avx512-vnni", CpuTarget("x86_64-linux-gnu", "znver5", ""), ["vpdpbusd", "zmm"]),
        ("avx-vnni", CpuTarget("x86_64-linux-gnu", "alderlake", ""), ["{vex}\tvpdpbusd"]),
        ("avx2", CpuTarget("x86_64-linux-gnu", "haswell", ""), ["vpmaddubsw"]),
        ("portable", CpuTarget("x86_64-linux-gnu", "x86-64", ""), []),
        ("portable", CpuTarget("aarch64-linux-gnu", "cortex-a53", ""), []),
    ],
)
@pytest.mark.slow
def test_compiles_for_its_processor(name, target, instructions):
    machine = target.create_machine()
    module = build_microkernel_module(INSTRUCTION_SETS[name])
    assembly = machine.emit_assembly(optimize_module(module, machine))
    assert all(instruction in assembly for instruction in instructions)
    assert "extendhf" not in assembly
    assert "fmaf" not in assembly


@pytest.mark.parametrize(
    ("target", "fastest"),
    [
        (ARM, "arm-dot"),
        (
            CpuTarget.from_features("arm64-apple-darwin", "apple-m1", "", {"ASIMDDP": True}),
            "arm-dot",
        ),
        (CpuTarget.from_features(*GRAVITON, {"ASIMD": True, "ASIMDDP": False}), "portable"),
    ],
)
def test_arms_dot_product_is_detected(target, fastest):
    assert supported_isas(target)[0].name == fastest


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-ld")),
    reason="needs qemu-user and binutils-aarch64-linux-gnu",
)
@pytest.mark.slow
def test_arm_microkernels_under_qemu(tmp_path):
    script = Script()

    def argument(value):
        is_address = isinstance(value, Address)
        return f"ptr getelementptr (i8, ptr @memory, i64 {value})" if is_address else f"i64 {value}"

    declarations = {
        f"declare void @{symbol}({', '.join(argument(a).split()[0] for a in arguments)})"
        for symbol, *arguments in script.calls
    }
    calls = [
        f"call void @{symbol}({', '.join(map(argument, rest))})" for symbol, *rest in script.calls
    ]
    data = "".join(f"\\{byte:02x}" for byte in script.memory)
    size = script.memory.size
    lines = [
        f'@memory = internal global [{size} x i8] c"{data}", align 64',
        *declarations,
        "declare void @finish(ptr, i64)",
        "define void @_start() {",
        *calls,
        f"call void @finish(ptr @memory, i64 {size})",
        "unreachable }",
    ]
    modules = {
        "main": binding.parse_assembly("\n".join(lines)),
        "microkernels": build_microkernel_module(supported_isas(ARM)[0]),
    }
    for name, module in modules.items():
        (tmp_path / f"{name}.o").write_bytes(compile_module(module, ARM))
    (tmp_path / "finish.s").write_text(WRITE_AND_EXIT)
    for command in (
        "aarch64-linux-gnu-as finish.s -o finish.o",
        "aarch64-linux-gnu-ld main.o microkernels.o finish.o -o program",
        "qemu-aarch64 -cpu neoverse-n1 program > memory",
    ):
        subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    script.check(np.fromfile(tmp_path / "memory", np.uint8))
