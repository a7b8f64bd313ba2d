"""Measure the speed, memory and traffic of training on several gloo ranks.

It also computes, from shapes alone, the memory that Mixtral needs on each of several GPUs.

python benchmarks/parallel.py TEXT
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from shapes import SHAPES
from tables import header, row

import moekit
from moekit.backends.cuda.device import HOPPER, Gpu
from moekit.distributed.group import DistributedContext
from moekit.distributed.sharding import ShardSpec
from moekit.engine.args import EngineArgs
from moekit.engine.memory import MemoryPlan
from moekit.model.moe import Experts
from moekit.model.specs import Role
from moekit.model.transformer import count_parameters
from moekit.training.args import SftArgs
from moekit.training.memory import TrainMemoryPlan

RUNS: dict[str, dict[str, Any]] = {
    "A new model, by default": {"steps": 16},
    "The same, 512 wide": {"steps": 7, "width": 512},
    "LoRA on Granite": {"steps": 3, "model": moekit.DEFAULT_MODEL, "full": False, "batch_size": 6},
}
TRAFFIC_TOKENS = 4096
GPU_COUNTS = (2, 4, 8, 16, 32, 64)
WORKER_FLAG = "--worker"


def launch_workers(world_size: int, worker: str, *arguments: object) -> list[float]:
    """Run one of `WORKERS` under torchrun, and return the main rank's result."""
    torchrun = "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={world_size}"
    command = [sys.executable, *torchrun, __file__, WORKER_FLAG, worker, *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def train_worker(text: str, out: str, options_json: str) -> list[float]:
    """Return tokens a second, and the bytes of weights and optimiser state on the fullest rank."""
    from unittest.mock import patch

    from moekit.training.optimizer import Optimizer

    rates: list[float] = []
    state_bytes = []
    state_dict = Optimizer.state_dict

    def measuring_state_dict(optimizer: Optimizer) -> dict[str, torch.Tensor]:
        shards = [getattr(t, "to_local", t.detach)() for t in state_dict(optimizer).values()]
        state_bytes.append(sum(shard.untyped_storage().nbytes() for shard in shards))
        return state_dict(optimizer)

    options = {"threads": 1, "held_out": 0, "context": 256, **json.loads(options_json)}
    options["callbacks"] = [lambda metrics: rates.append(metrics["tokens_per_second"])]
    with patch.object(Optimizer, "state_dict", measuring_state_dict):
        moekit.train(text, out, **options)
    max_bytes = max(DistributedContext.from_environment().all_gather(state_bytes[0]))
    return [median(rates[len(rates) // 3 :]), max_bytes]


def traffic_worker(shape: str) -> list[float]:
    """Return a token's bytes in one layer's forward and backward passes: sent, and the minimum."""
    from moekit.backends.cpu.train.ops import CpuTrainingOps
    from moekit.distributed.all_to_all import AllToAllDispatcher

    config = SHAPES[shape]
    context = DistributedContext.from_environment()
    context.init_process_group(False, 600)
    torch.manual_seed(context.rank)
    num_local_experts = config.num_experts // context.world_size
    layer = moekit.MoE(config.hidden_size, 32, config.num_experts, config.top_k)
    layer.experts = Experts(Role.ROUTED_EXPERT, config.hidden_size, 32, num_local_experts)
    layer.dispatcher = AllToAllDispatcher(torch.distributed.group.WORLD, num_local_experts)
    x = torch.randn(TRAFFIC_TOKENS, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    expert_ranks = (layer.router(x).ids // num_local_experts).tolist()
    num_remote = sum(len(set(ranks) - {context.rank}) for ranks in expert_ranks)
    # A row goes to each remote rank and comes back, and so does its gradient.
    min_bytes = 4 * x[0].nbytes * sum(context.all_gather(num_remote))

    def loopback_bytes() -> int:
        context.barrier()
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    before = loopback_bytes()
    context.barrier()
    layer(x, CpuTrainingOps(x.dtype)).sum().backward()
    sent_bytes = loopback_bytes() - before
    total_tokens = TRAFFIC_TOKENS * context.world_size
    return [sent_bytes / total_tokens, min_bytes / total_tokens]


WORKERS: dict[str, Callable[..., list[float]]] = {"train": train_worker, "traffic": traffic_worker}


def compute_gpu_memory() -> None:
    gpu = Gpu(torch.device("meta"), "", HOPPER, 132)
    header("GB on each GPU (computed)", "GPUs", *map(str, GPU_COUNTS))
    for title, shape in (("8x7B", "mixtral"), ("8x22B", "mixtral-8x22b")):
        config = SHAPES[shape]
        # LoRA's parameters are its rank, 8, times the inputs and outputs of the matrices it adapts.
        expert_dims = 3 * config.num_experts * (config.hidden_size + config.moe_intermediate_size)
        attention_dims = (6 + 2 * config.num_kv_heads / config.num_heads) * config.hidden_size
        lora_parameters = int(8 * config.num_layers * (expert_dims + attention_dims))
        for method, weights, full in (
            ("LoRA over `q8`", "q8", False),
            ("LoRA", "bf16", False),
            ("every weight", "bf16", True),
        ):
            num_trainable = count_parameters(config)[0] if full else lora_parameters
            cells = []
            for n in GPU_COUNTS:
                args = SftArgs(full=full, batch_size=4 * n, expert_parallel=min(n, 8))
                train_plan = TrainMemoryPlan(
                    config, args, num_trainable, 2048, gpu, 0, weights, True, None, n
                )
                cells.append(f"{train_plan.required_bytes / 1e9:,.0f}")
            row(f"{title}, training {method}", *cells)
        cells = []
        for n in GPU_COUNTS:
            tensor_parallel, expert_parallel = min(n, 8), max(n // 8, 1)
            engine_args = EngineArgs(
                tensor_parallel=tensor_parallel, expert_parallel=expert_parallel
            )
            shard = ShardSpec.for_rank(0, expert_parallel, tensor_parallel).shard_config(config)
            plan = MemoryPlan(shard, engine_args, "bf16", gpu, 0)
            cells.append(f"{(plan.non_kv_cache_bytes + 512 * plan.backend.page_bytes) / 1e9:,.0f}")
        row(f"{title}, serving `bf16`", *cells)


def run_training(text: Path, world_size: int, **options: object) -> list[float]:
    options = {"expert_parallel": world_size, **options}
    with tempfile.TemporaryDirectory() as out:
        return launch_workers(world_size, "train", text, out, json.dumps(options))


def measure_rate(text: Path, options: dict[str, Any], world_size: int) -> float:
    rate, _ = run_training(text, world_size, **options)
    return rate


def bench_speed(text: Path, rounds: int) -> None:
    """Two separate runs at once give the upper bound, since cores share caches and memory."""
    header("A core for each rank", "Tokens a second", "One rank", "Two", "Two separate runs")
    for name, options in RUNS.items():
        rate = partial(measure_rate, text, options)
        with ThreadPoolExecutor(2) as pool:
            rates = [(rate(1), rate(2), sum(pool.map(rate, (1, 1)))) for _ in range(rounds)]
        one_rank, *others = map(median, zip(*rates, strict=True))
        row(name, f"{one_rank:,.0f}", *(f"{each:,.0f} ({each / one_rank:.2f}×)" for each in others))


def bench_memory(text: Path) -> None:
    header("The fullest rank", "Ranks", "Expert parallel", "Weights and optimiser state")
    sizes = []
    for world_size, expert_parallel in ((1, 1), (2, 2), (2, 1), (4, 4), (4, 2)):
        _, size = run_training(text, world_size, expert_parallel=expert_parallel, steps=1)
        sizes.append(size)
        row(world_size, expert_parallel, f"{size / 1e6:,.0f} MB (1/{sizes[0] / size:.2f})")


def bench_traffic() -> None:
    header("Bytes for each token", "Routing", "Ranks", "Sent", "Minimum")
    for shape, world_size in (("mixtral", 2), ("granite", 2), ("deepseek", 4)):
        sent, minimum = launch_workers(world_size, "traffic", shape)
        row(shape, world_size, f"{sent:,.0f} (+{sent / minimum - 1:.1%})", f"{minimum:,.0f}")


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "speed": lambda: bench_speed(args.text, args.rounds),
        "memory": lambda: bench_memory(args.text),
        "wire": bench_traffic,
        "computed": compute_gpu_memory,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    for part in args.only:
        parts[part]()


def run_worker(name: str, *arguments: str) -> None:
    result = WORKERS[name](*arguments)
    if DistributedContext.from_environment().is_main:
        print(json.dumps(result))


if __name__ == "__main__":
    if sys.argv[1:2] == [WORKER_FLAG]:
        run_worker(*sys.argv[2:])
    else:
        main()
