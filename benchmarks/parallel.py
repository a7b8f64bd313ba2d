"""Training on several gloo ranks: speed, memory and traffic. Also the computed table for GPUs.

python benchmarks/parallel.py TEXT
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil
import torch
from shapes import SHAPES
from tables import header, row

import moekit
from moekit.backends.cuda.device import HOPPER, Gpu
from moekit.checkpoint.formats import count_parameters
from moekit.distributed.group import DistributedContext
from moekit.distributed.sharding import get_shard_spec
from moekit.engine.args import EngineArgs
from moekit.engine.memory import MemoryPlan
from moekit.training.args import SftArgs
from moekit.training.memory import TrainMemoryPlan

RUNS = {
    "A new model, by default": {"steps": 16},
    "The same, 512 wide": {"steps": 7, "width": 512},
    "LoRA on Granite": {"steps": 3, "model": moekit.DEFAULT_MODEL, "full": False, "batch_size": 6},
}
TOKENS = 4096


def on_ranks(count: int, *arguments: object) -> list[float]:
    launch = "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"
    command = [sys.executable, *launch, __file__, "", *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def train(text: str, out: str, options: str) -> list[float]:
    """Tokens a second, and the bytes of the weights and moments on the fullest rank."""
    from unittest.mock import patch

    from moekit.training.optimizer import Optimizer

    rates, sizes, state = [], [], Optimizer.state_dict

    def measured(optimiser: Optimizer) -> dict[str, torch.Tensor]:
        parts = [getattr(t, "to_local", t.detach)() for t in state(optimiser).values()]
        sizes.append(sum(part.untyped_storage().nbytes() for part in parts))
        return state(optimiser)

    options = {"threads": 1, "held_out": 0, "context": 256, **json.loads(options)}
    with patch.object(Optimizer, "state_dict", measured):
        moekit.train(
            text, out, callbacks=[lambda m: rates.append(m["tokens_per_second"])], **options
        )
    return [
        median(rates[len(rates) // 3 :]),
        max(DistributedContext.from_environment().all_gather(sizes[0])),
    ]


def traffic(name: str) -> list[float]:
    """Bytes for each token through one layer and back: on the wire, and the least possible."""
    from moekit.backends.cpu.train.ops import CpuTrainingOps
    from moekit.distributed.all_to_all import AllToAllDispatcher

    ranks, c = DistributedContext.from_environment(), SHAPES[name]
    ranks.init_process_group(False, 600)
    torch.manual_seed(ranks.rank)
    layer, held = (
        moekit.MoE(c.hidden_size, 32, c.num_experts, c.top_k),
        c.num_experts // ranks.world_size,
    )
    layer.experts = type(layer.experts)(c.hidden_size, 32, held)
    layer.dispatcher = AllToAllDispatcher(torch.distributed.group.WORLD, held)
    x = torch.randn(TOKENS, c.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    homes = (layer.router(x).ids // held).tolist()
    trips = sum(len(set(each) - {ranks.rank}) for each in homes)
    least = 4 * x[0].nbytes * sum(ranks.all_gather(trips))  # there and back, and the gradients

    def sent() -> int:
        ranks.barrier()
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    before = sent()
    ranks.barrier()
    layer(x, CpuTrainingOps(x.dtype)).sum().backward()
    return [each / (TOKENS * ranks.world_size) for each in (sent() - before, least)]


def computed() -> None:
    card, counts = Gpu(torch.device("meta"), "", HOPPER, 132), (2, 4, 8, 16, 32, 64)
    header("GB on each GPU (computed)", "GPUs", *map(str, counts))
    for title, name in (("8x7B", "mixtral"), ("8x22B", "mixtral-8x22b")):
        c = SHAPES[name]
        sides = (
            3 * c.num_experts * (c.hidden_size + c.moe_intermediate_size)
            + (6 + 2 * c.num_kv_heads / c.num_heads) * c.hidden_size
        )
        ways = {"LoRA over `q8`": "q8", "LoRA": "bf16", "every weight": "bf16"}
        for way, weights in ways.items():
            full = "LoRA" not in way
            trained = count_parameters(c)[0] if full else int(8 * c.num_layers * sides)
            settings = (
                SftArgs(full=full, batch_size=4 * n, expert_parallel=min(n, 8)) for n in counts
            )
            footings = [
                TrainMemoryPlan(c, s, trained, 2048, card, 0, weights, True, None, n)
                for s, n in zip(settings, counts, strict=True)
            ]
            row(
                f"{title}, training {way}",
                *(f"{each.required_bytes / 1e9:,.0f}" for each in footings),
            )
        cells = []
        for n in counts:
            wishes = EngineArgs(tensor_parallel=min(n, 8), expert_parallel=max(n // 8, 1))
            p = MemoryPlan(get_shard_spec(wishes, 0).shard_config(c), wishes, "bf16", card, 0)
            cells.append(f"{(p.non_kv_cache_bytes + 512 * p.page_bytes) / 1e9:,.0f}")
        row(f"{title}, serving `bf16`", *cells)


def trained(text: Path, count: int, **options: object) -> list[float]:
    with tempfile.TemporaryDirectory() as out:
        return on_ranks(count, "train", text, out, json.dumps({"expert_parallel": count} | options))


def speed(text: Path, rounds: int) -> None:
    """The limit is two runs of one rank at once, since cores share caches and memory."""
    header("A core for each rank", "Tokens a second", "One rank", "Two", "Two runs apart")
    for name, options in RUNS.items():

        def rate(count: int, options: dict = options) -> float:
            return trained(text, count, **options)[0]

        with ThreadPoolExecutor(2) as pool:
            rates = [(rate(1), rate(2), sum(pool.map(rate, (1, 1)))) for _ in range(rounds)]
        one, *others = map(median, zip(*rates, strict=True))
        row(name, f"{one:,.0f}", *(f"{each:,.0f} ({each / one:.2f}×)" for each in others))


def memory(text: Path) -> None:
    header("The fullest rank", "Ranks", "Expert parallel", "Weights and moments")
    ways = (1, 1), (2, 2), (2, 1), (4, 4), (4, 2)
    sizes = [trained(text, n, expert_parallel=parallel, steps=1)[1] for n, parallel in ways]
    for way, size in zip(ways, sizes, strict=True):
        row(*way, f"{size / 1e6:,.0f} MB (1/{sizes[0] / size:.2f})")


def wire() -> None:
    header("Bytes for each token", "Routing", "Ranks", "Sent", "Least")
    for name, count in (("mixtral", 2), ("granite", 2), ("deepseek", 4)):
        sent, least = on_ranks(count, "traffic", name)
        row(name, count, f"{sent:,.0f} (+{sent / least - 1:.1%})", f"{least:,.0f}")


def main() -> None:
    parts = {
        "speed": lambda: speed(args.text, args.rounds),
        "memory": lambda: memory(args.text),
        "wire": wire,
        "computed": computed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    for part in args.only:
        parts[part]()


if __name__ == "__main__" and sys.argv[1:2] == [""]:
    numbers = {"train": train, "traffic": traffic}[sys.argv[2]](*sys.argv[3:])
    print(json.dumps(numbers) * DistributedContext.from_environment().is_main)
elif __name__ == "__main__":
    main()
