"""Compare training throughput and memory with transformers and PEFT, as Markdown tables.

A step is the forward pass, the backward pass and AdamW. Each setting runs in its own process, and
speed-ups are relative to the peer's best setting that does not use moekit's experts.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from tables import header, row

import moekit
from moekit.training.args import SftArgs
from moekit.training.base_model import BaseModel
from moekit.training.dataset import Corpus
from moekit.training.memory import retain_freed_memory

TEXT = Path(__file__).parents[1] / "LICENSE"
SMALL_CONFIG: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "vocab_size": 8192,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 128,
    "max_position_embeddings": 256,
}


class Case(NamedTuple):
    title: str
    batch_size: int
    seq_len: int


CASES = {
    "lora": Case("LoRA of rank 8 on Granite's attention and experts", 2, 512),
    "small": Case("Pre-training 8 of 64 experts, 256 wide", 8, 256),
    "full": Case("Every weight of Granite", 8, 2048),
}

MOEKIT_SETTINGS = {"lora": ["auto", "q8", "q4"], "small": ["auto", "f32"], "full": ["auto"]}
PEER_SETTINGS = {
    "lora": ["bf16 grouped_mm", "bf16 moekit"],
    "small": ["mixed grouped_mm", "mixed eager", "f32 grouped_mm", "f32 eager", "mixed moekit"],
    "full": ["mixed grouped_mm", "mixed moekit"],
}
"""A precision and an experts implementation. `mixed` has float32 weights and bf16 matmuls."""

WARMUP_STEPS = 2

TrainStep = Callable[[torch.Tensor], float]


def build_moekit_step(case: str, model: str, setting: str, device: str) -> TrainStep:
    from moekit.distributed.single_device import SingleDevice
    from moekit.training.load_balancing import AuxLossConfig
    from moekit.training.loss import LossComputer
    from moekit.training.memory import plan_train_memory
    from moekit.training.optimizer import Optimizer
    from moekit.training.trainable_model import FullTrainableModel, LoraTrainableModel

    _, batch_size, seq_len = CASES[case]
    args = SftArgs(model=model, weights=setting, device=device, full=case != "lora", raw=True)
    base = BaseModel(args, [Corpus(TEXT)])
    plan = plan_train_memory(
        base.config, replace(args, recompute=False), base.num_trainable_parameters, seq_len
    )
    ops = plan.build_ops()
    strategy = SingleDevice()
    model_class = FullTrainableModel if args.full else LoraTrainableModel
    trainable = model_class(base, args, plan.weights, ops, strategy)
    loss_computer = LossComputer(trainable.model, ops, AuxLossConfig(0.01), batch_size * seq_len)
    optimizer = Optimizer(strategy, 0.1, 0.95, 1.0)

    def step(ids: torch.Tensor) -> float:
        metrics = loss_computer.forward_backward([[sequence] for sequence in ids.int().numpy()])
        optimizer.step(1e-5, optimizer.collect_gradients())
        return metrics["loss"].item()

    return step


def build_peer_step(case: str, model: str, setting: str, device: str) -> TrainStep:
    import peft
    import transformers

    moekit.register_experts()
    precision, experts = setting.split()
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    peer = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, experts_implementation=experts
    )
    if case == "lora":
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        attention = [f"{name}_proj" for name in "qkvo"]
        peer = peft.get_peft_model(
            peer, peft.LoraConfig(r=8, target_modules=attention, target_parameters=stacks)
        )
    trainable = [p for p in peer.to(device).train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-5, fused=True)

    def step(ids: torch.Tensor) -> float:
        ids = ids[:, :-1].to(device)
        with torch.autocast(device, torch.bfloat16, precision == "mixed"):
            loss = peer(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def measure(side: str, case: str, model: str, setting: str, device: str, num_steps: str) -> None:
    """Print one setting's tokens a second and peak memory. This runs in a process of its own."""
    build_step = build_moekit_step if side == "moekit" else build_peer_step
    step = build_step(case, model, setting, device)
    _, batch_size, seq_len = CASES[case]
    torch.manual_seed(0)
    seconds = []
    with retain_freed_memory() if side == "moekit" else nullcontext():
        for ids in torch.randint(8192, (WARMUP_STEPS + int(num_steps), batch_size, seq_len + 1)):
            start = time.perf_counter()
            step(ids)
            seconds.append(time.perf_counter() - start)
    if device == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps([batch_size * seq_len / median(seconds[WARMUP_STEPS:]), peak_bytes]))


def save_random_model(case: str, folder: Path) -> Path:
    """Save a model of the case's shape, with no download. Its tokenizer is never used."""
    import transformers
    from gpu_peers import transformers_config
    from shapes import SHAPES

    from moekit.training.tokenizer_training import train_tokenizer

    config = (
        transformers.AutoConfig.for_model(**SMALL_CONFIG)
        if case == "small"
        else transformers_config(SHAPES["granite"])
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    train_tokenizer([[TEXT.read_text()]], 300, folder)
    return folder


def compare(case: str, device: str, rounds: int, folder: Path) -> None:
    title, batch_size, seq_len = CASES[case]
    model = moekit.DEFAULT_MODEL if case == "lora" else str(save_random_model(case, folder))
    num_steps = "3" if case == "lora" else "10"
    runs = [("moekit", setting) for setting in MOEKIT_SETTINGS[case]]
    runs += [("peer", setting) for setting in PEER_SETTINGS[case]]
    results: dict[tuple[str, str], list[list[float]]] = {run: [] for run in runs}
    for _ in range(rounds):
        for side, setting in runs:
            command = [sys.executable, __file__, "--measure", side, case, model, setting]
            command += [device, num_steps]
            output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
            results[side, setting].append(json.loads(output))

    rates = {run: median(rate for rate, _ in results[run]) for run in runs}
    baseline = max(rates["peer", each] for each in PEER_SETTINGS[case] if "moekit" not in each)
    peer_name = "PEFT" if case == "lora" else "transformers"
    header(f"{title}: {batch_size} × {seq_len:,} tokens", "", "Tokens a second", "Peak memory")
    for side, setting in runs:
        rate = rates[side, setting]
        peak_bytes = max(peak for _, peak in results[side, setting])
        row(
            f"{'moekit' if side == 'moekit' else peer_name}, `{setting}`",
            f"{rate:,.0f} ({rate / baseline:.2f}×)",
            f"{peak_bytes / 1e9:.1f} GB",
        )


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    default_cases = ["full"] if device == "cuda" else ["lora", "small"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=default_cases)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=6, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(*args.measure)
        return
    for case in args.only:
        with tempfile.TemporaryDirectory() as folder:
            compare(case, device, args.rounds, Path(folder))


if __name__ == "__main__":
    main()
