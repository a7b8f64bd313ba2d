"""Training steps beside transformers and PEFT, each in a process of its own, as Markdown.

A step is the forward pass, the backward pass and AdamW. Each peer gets its best settings.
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

import torch
from tables import header, row

import moekit
from moekit.training.args import SftArgs
from moekit.training.base_model import BaseModel
from moekit.training.dataset import Corpus
from moekit.training.memory import retain_freed_memory

TEXT = Path(__file__).parents[1] / "LICENSE"
SMALL = {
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
CASES = {
    "lora": ("LoRA of rank 8 on Granite's attention and experts", 2, 512),
    "small": ("Pre-training 8 of 64 experts, 256 wide", 8, 256),
    "full": ("Every weight of Granite", 8, 2048),
}
"""A title, and a step's sequences and their length."""

OURS = {"lora": ["auto", "q8", "q4"], "small": ["auto", "f32"], "full": ["auto"]}
THEIRS = {
    "lora": ["bf16 grouped_mm", "bf16 moekit"],
    "small": ["mixed grouped_mm", "mixed eager", "f32 grouped_mm", "f32 eager", "mixed moekit"],
    "full": ["mixed grouped_mm", "mixed moekit"],
}
"""`mixed` is our precision: float32 weights with bf16 products."""

Step = Callable[[torch.Tensor], object]


def ours(case: str, model: str, setting: str, device: str) -> Step:
    from moekit.distributed.single_device import SingleDevice
    from moekit.training.load_balancing import AuxLossConfig
    from moekit.training.loss import LossComputer
    from moekit.training.memory import plan_train_memory
    from moekit.training.optimizer import Optimizer
    from moekit.training.trainable_model import FullTrainableModel, LoraTrainableModel

    settings = SftArgs(model=model, weights=setting, device=device, full=case != "lora", raw=True)
    origin, (_, sequences, length) = BaseModel(settings, [Corpus(TEXT)]), CASES[case]
    footing = plan_train_memory(
        origin.config, replace(settings, recompute=False), origin.num_trainable_parameters, length
    )
    ops = footing.build_ops()
    kind, spread = FullTrainableModel if settings.full else LoraTrainableModel, SingleDevice()
    model = kind(origin, settings, footing.weights, ops, spread).model
    trainer = LossComputer(model, ops, AuxLossConfig(0.01), sequences * length)
    optimiser = Optimizer(spread, 0.1, 0.95, 1.0)

    def step(ids: torch.Tensor) -> float:
        measures = trainer.forward_backward([[each] for each in ids.int().numpy()])
        optimiser.step(1e-5, optimiser.collect_gradients())
        return measures["loss"].item()

    return step


def theirs(case: str, model: str, setting: str, device: str) -> Step:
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
        attention = [f"{which}_proj" for which in "qkvo"]
        peer = peft.get_peft_model(
            peer, peft.LoraConfig(r=8, target_modules=attention, target_parameters=stacks)
        )
    trained = [p for p in peer.to(device).train().parameters() if p.requires_grad]
    optimiser = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step(ids: torch.Tensor) -> float:
        ids = ids[:, :-1].to(device)
        with torch.autocast(device, torch.bfloat16, precision == "mixed"):
            loss = peer(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step


def measure(side: str, case: str, model: str, setting: str, device: str, steps: str) -> None:
    step, (_, sequences, length) = globals()[side](case, model, setting, device), CASES[case]
    torch.manual_seed(0)
    seconds = []
    with retain_freed_memory() if side == "ours" else nullcontext():
        for ids in torch.randint(8192, (int(steps) + 2, sequences, length + 1)):
            began = time.perf_counter()
            step(ids)
            seconds.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else peak
    print(json.dumps([sequences * length / median(seconds[2:]), peak]))


def random_model(case: str, folder: Path) -> Path:
    """Granite's shape needs no download. The tokenizer is never used."""
    import transformers
    from gpu_peers import transformers_config
    from shapes import SHAPES

    from moekit.training.tokenizer_training import train_tokenizer

    config = (
        transformers.AutoConfig.for_model(**SMALL)
        if case == "small"
        else transformers_config(SHAPES["granite"])
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    train_tokenizer([[TEXT.read_text()]], 300, folder)
    return folder


def compare(case: str, device: str, rounds: int, folder: Path) -> None:
    title, sequences, length = CASES[case]
    model = moekit.DEFAULT_MODEL if case == "lora" else random_model(case, folder)
    runs = {("ours", s): [] for s in OURS[case]} | {("theirs", s): [] for s in THEIRS[case]}
    for _ in range(rounds):
        for (side, setting), results in runs.items():
            command = [sys.executable, __file__, "--measure", side, case, model, setting, device]
            steps = "3" if case == "lora" else "10"
            output = subprocess.run([*command, steps], stdout=subprocess.PIPE, check=True).stdout
            results.append(json.loads(output))
    rates = {key: median(rate for rate, _ in results) for key, results in runs.items()}
    best = max(rate for (side, s), rate in rates.items() if side == "theirs" and "moekit" not in s)
    header(f"{title}: {sequences} × {length:,} tokens", "", "Tokens a second", "Peak memory")
    for (side, setting), results in runs.items():
        name = "moekit" if side == "ours" else "PEFT" if case == "lora" else "transformers"
        rate, peak = rates[side, setting], max(peak for _, peak in results)
        row(f"{name}, `{setting}`", f"{rate:,.0f} ({rate / best:.2f}×)", f"{peak / 1e9:.1f} GB")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=CASES,
        default=["full"] if device == "cuda" else ["lora", "small"],
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=6, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(*args.measure)
    for case in args.only:
        with tempfile.TemporaryDirectory() as folder:
            compare(case, device, args.rounds, Path(folder))
    return None


if __name__ == "__main__":
    main()
