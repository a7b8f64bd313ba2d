"""Each instruction set's tiles, against integer arithmetic in NumPy."""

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
from moekit.backends.cpu.layout import ACT_BLOCK_BYTES, block_scale_bytes
from moekit.backends.cpu.llvm import CpuTarget, compile_module, optimize_module
from moekit.backends.cpu.microkernels import build_microkernel_module
from moekit.backends.cpu.microkernels.isa import INSTRUCTION_SETS
from moekit.quant import QUANT_BITS

GRAVITON = "aarch64-unknown-linux-gnu", "generic", "+aes,+crc,+fp-armv8,+lse,+neon,+sha2"
"""As llvmlite reports it, with no dot product. A generic processor implies none either."""
ARM = CpuTarget.from_features(*GRAVITON, {"ASIMD": True, "ASIMDDP": True})
BLOCKS, STEPS = 3, 10
HEIGHTS = range(1, 14)
WRITE_AND_EXIT = """
.global finish
finish:
    mov x2, x1; mov x1, x0; mov x0, 1; mov x8, 64; svc 0
    mov x0, 0; mov x8, 93; svc 0
"""


class Address(int):
    """An offset into a script's memory."""


class Script:
    """Calls of every tile at every height, on one block of memory, and what they should leave."""

    def __init__(self):
        self.memory, self.calls, self._used = aligned_zeros(2**19, np.uint8), [], 0
        random = np.random.default_rng(0)
        x = random.standard_normal((13, 32 * BLOCKS), np.float32)
        # The inputs that come nearest to overflowing a 16-bit sum.
        x[0], x[1], x[2], x[3] = 1, -1, np.resize([1, -1], x.shape[1]), 0
        x[4] = np.resize([1, 0, 0, 0], x.shape[1])
        self.x, self.products = x, []
        for kind, bits in QUANT_BITS.items():
            weights = random.standard_normal((32, 32 * BLOCKS), np.float32)
            weights[:5], weights[5:10] = x[:5], -x[:5]
            weights[10] *= 1e-5  # a subnormal float16 scale
            panels = pack(weights, kind)
            # The highest and lowest codes that a file can hold.
            panels.scales_and_codes()[1].reshape(-1, 32, 4)[:, 11:13] = [[255], [0]]
            packed, blocks = (
                self.add(panels.data),
                self.add(np.zeros((13, BLOCKS, ACT_BLOCK_BYTES), np.uint8)),
            )
            self.calls.append((f"quantise{bits}", self.add(x), blocks, 13 * BLOCKS))
            for rows in HEIGHTS:
                order, out = (
                    random.permutation(13)[:rows],
                    self.add(np.zeros((rows, 40), np.float32)),
                )
                matrix = (
                    packed,
                    Address(packed + block_scale_bytes(kind) * BLOCKS),
                    32 * bits * BLOCKS,
                )
                self.calls.append(
                    (f"multiply_{kind}", *matrix, blocks, self.add(order), rows, BLOCKS, out, 40)
                )
                self.products.append((unpack(panels), blocks, order, out))
        self.pairs = []
        for rows in HEIGHTS:
            panel = random.integers(-4095, 4096, (STEPS, 32, 2), np.int16)
            a, before = (
                random.integers(-9000, 9000, (rows, STEPS, 2), np.int16),
                random.integers(-99, 99, (rows, 32), np.int32),
            )
            out, ahead, keep = self.add(before), self.add(np.zeros(4, np.int64)), rows % 2
            self.calls.append(
                (
                    "pairs",
                    self.add(panel),
                    STEPS,
                    self.add(a),
                    2 * STEPS,
                    rows,
                    out,
                    32,
                    keep,
                    ahead,
                )
            )
            self.pairs.append(
                (out, np.einsum("rsp,scp->rc", a, panel, dtype=np.int64) + keep * before)
            )

    def add(self, array):
        start, self._used = self._used, self._used + array.nbytes + -array.nbytes % 64
        self.memory[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
        return Address(start)

    def check(self, memory):
        def read(address, dtype, *shape):
            return memory[address:].view(dtype)[: np.prod(shape)].reshape(shape)

        for weights, address, order, out in self.products:
            blocks = read(address, np.uint8, 13, BLOCKS, ACT_BLOCK_BYTES)
            scales = blocks[..., 32:36].view(np.float32).astype(np.float64)
            rounded, exact = blocks[..., :32].view(np.int8) * scales, self.x.reshape(13, BLOCKS, 32)
            assert (np.abs(rounded - exact) <= 0.501 * scales).all()
            assert (scales <= np.abs(exact).max(-1, keepdims=True) / 31 + 1e-29).all()
            rows = rounded.reshape(13, -1)[order]
            difference = read(out, np.float32, len(order), 40)[:, :32] - rows @ weights.T
            assert (np.abs(difference) <= 1e-6 * (np.abs(rows) @ np.abs(weights).T)).all()
            assert not read(out, np.float32, len(order), 40)[:, 32:].any()
        for out, expected in self.pairs:
            assert np.array_equal(read(out, np.int32, *expected.shape), expected)


@pytest.mark.parametrize("name", RUNNABLE)
def test_tiles(name):
    script, tiles = Script(), get_microkernels(name)
    base = script.memory.ctypes.data
    for symbol, *arguments in script.calls:
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(tiles[symbol])
        function(*(base + a if isinstance(a, Address) else a for a in arguments))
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
    assembly = machine.emit_assembly(
        optimize_module(build_microkernel_module(INSTRUCTION_SETS[name]), machine)
    )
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
def test_arm_tiles_under_qemu(tmp_path):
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
    data, size = "".join(f"\\{byte:02x}" for byte in script.memory), script.memory.size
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
        "tiles": build_microkernel_module(supported_isas(ARM)[0]),
    }
    for name, module in modules.items():
        (tmp_path / f"{name}.o").write_bytes(compile_module(module, ARM))
    (tmp_path / "finish.s").write_text(WRITE_AND_EXIT)
    for command in (
        "aarch64-linux-gnu-as finish.s -o finish.o",
        "aarch64-linux-gnu-ld main.o tiles.o finish.o -o program",
        "qemu-aarch64 -cpu neoverse-n1 program > memory",
    ):
        subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    script.check(np.fromfile(tmp_path / "memory", np.uint8))
