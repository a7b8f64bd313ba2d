"""The kernels compile for each generation of chips, and fit in their shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from moekit.backends.cuda.kernels import configs

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_compile.py"
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_mixtral_in_every_format(architecture):
    environment = {name: v for name, v in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, SCRIPT, str(architecture), "--shapes", "mixtral"]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert not [k for k in kernels if k["shared"] > SHARED_MEMORY[architecture]]

    assert {"gradients._outer", "gradients._expand"} <= {k["kernel"] for k in kernels}
    products = [k for k in kernels if k["kernel"] == "gemm._multiply"]
    table = configs.HOPPER_GEMM_CONFIGS if architecture == 90 else configs.DEFAULT_GEMM_CONFIGS
    kinds = table.keys() - ({"fp8"} if architecture == 80 else set())
    reached = {(k["sizes"]["M"], k["sizes"]["N"], k["sizes"]["K"]) for k in products}
    assert reached >= {tile[:3] for kind in kinds for tile in table[kind].values()}
    # Weights that are expanded in registers must not be overwritten by the next step.
    assert not [k for k in products if k["sizes"]["BITS"] and k["overlaps"]]
    fast_load = "cp.async.bulk.tensor" if architecture == 90 else "cp.async.cg"
    # An adapter's second factor takes a single step, so it has nothing to load ahead.
    looping = [k for k in products if k["sizes"]["WIDTH"] > k["sizes"]["K"]]
    assert all({fast_load, "cp.async.cg"} & set(k["uses"]) for k in looping)
    assert any(fast_load in k["uses"] for k in products)
