"""The kernels compile for each GPU architecture, and fit in its shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moekit.backends.cuda.kernels import configs

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_compile.py"
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def compile_kernels(architecture, *options):
    """Return the resource usage of each kernel, all of which must fit in shared memory."""
    environment = {name: v for name, v in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, SCRIPT, str(architecture), *options]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert not [k for k in kernels if k["shared"] > SHARED_MEMORY[architecture]]
    return kernels


@pytest.mark.slow
def test_latent_attention_fits_the_smallest_shared_memory():
    kernels = compile_kernels(89, "--shapes", "deepseek-v2-lite", "--weights", "bf16", "f32")
    assert "mla._write_latent_kernel" in {k["kernel"] for k in kernels}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_mixtral_in_every_format(architecture):
    kernels = compile_kernels(architecture, "--shapes", "mixtral")
    training_kernels = {"gradients._grouped_wgrad_kernel", "gradients._dequantize_kernel"}
    assert training_kernels <= {k["kernel"] for k in kernels}
    gemms = [k for k in kernels if k["kernel"] == "gemm._grouped_gemm_kernel"]
    table = configs.HOPPER_GEMM_CONFIGS if architecture == 90 else configs.DEFAULT_GEMM_CONFIGS
    weight_types = table.keys() - ({"fp8"} if architecture == 80 else set())
    reached = {tuple(k["sizes"][f"BLOCK_{axis}"] for axis in "MNK") for k in gemms}
    assert reached >= {
        (config.block_m, config.block_n, config.block_k)
        for weight_type in weight_types
        for config in table[weight_type].values()
    }
    # Weights that are dequantised in registers must not be overwritten by the next iteration.
    assert not [k for k in gemms if k["sizes"]["BITS"] and k["overlaps"]]
    async_load = "cp.async.bulk.tensor" if architecture == 90 else "cp.async.cg"
    # LoRA's expand matmul has a single iteration, so it has nothing to load ahead.
    pipelined = [k for k in gemms if k["sizes"]["K"] > k["sizes"]["BLOCK_K"]]
    assert all({async_load, "cp.async.cg"} & set(k["uses"]) for k in pipelined)
    assert any(async_load in k["uses"] for k in gemms)
