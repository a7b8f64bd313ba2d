"""Compare routing analysis and evaluation on Granite with transformers, in speed and results."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import TypeVar

import numpy as np
import torch
import transformers
from lm_eval.models.huggingface import HFLM
from tables import header, row

import moekit
from moekit.analysis.traces import trace_routing
from moekit.evaluation.harness import MoekitLM
from moekit.evaluation.tasks import evaluate_task, prepare_tasks

WINDOW = 512

T = TypeVar("T")


def timed(call: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


@torch.no_grad()
def route_with_hooks(model: transformers.PreTrainedModel, ids: list[int]) -> np.ndarray:
    """Return the selected experts as `[tokens, layers, top_k]`, without running the LM head."""
    layer_ids: list[torch.Tensor] = []
    routers = [module for name, module in model.named_modules() if name.endswith(".router")]
    hooks = [r.register_forward_hook(lambda _, __, out: layer_ids.append(out[2])) for r in routers]
    windows = []
    for window in torch.tensor(ids).split(WINDOW):
        model.model(window[None], use_cache=False)
        windows.append(torch.stack(layer_ids, 1))
        layer_ids.clear()
    for hook in hooks:
        hook.remove()
    return torch.cat(windows).numpy()


def bench_routing(text: Path, rounds: int) -> None:
    llm = moekit.load(device="cpu")
    peer = transformers.AutoModelForCausalLM.from_pretrained(moekit.DEFAULT_MODEL, dtype="bfloat16")
    num_tokens = 16 * WINDOW
    ids = llm.tokenizer.encode(text.read_text())[:num_tokens]
    rng = np.random.default_rng()

    def prefill() -> object:
        """A random first token keeps each window from hitting the prefix cache."""
        starts = range(0, num_tokens, WINDOW)
        prompts = [[rng.integers(99, 49000), *ids[start + 1 : start + WINDOW]] for start in starts]
        return llm.generate(prompts, max_tokens=1)

    def analyze() -> object:
        return moekit.analysis.routing(llm, text, max_tokens=num_tokens)

    cases = {
        "Prefill alone": prefill,
        "`routing`, with all its statistics": analyze,
        "Hooks on transformers in bf16, with none": lambda: route_with_hooks(peer, ids),
    }
    runs = [[timed(case)[0] for case in cases.values()] for _ in range(rounds + 1)]
    times = np.array(runs[1:])  # The first round is a warm-up.
    header("Routing", "", "Tokens a second", "Of prefill")
    for name, seconds in zip(cases, times.T, strict=True):
        row(name, f"{num_tokens / median(seconds):,.0f}", f"{median(times[:, 0] / seconds):.0%}")


def bench_mmlu(folder: Path, limit: int) -> None:
    """Only one subject is run, since lm-eval's `hf` backend is slow."""
    header("5-shot MMLU, with defaults", "", "Questions", "Seconds", "Accuracy")
    models = {"moekit": MoekitLM(device="cpu"), "`hf`": HFLM(moekit.DEFAULT_MODEL, device="cpu")}
    for name, model in models.items():
        (task,) = prepare_tasks([], {"mmlu": folder}, None, False)
        task = task._replace(subtasks={"mmlu_astronomy": task.subtasks["mmlu_astronomy"]})
        seconds, result = timed(partial(evaluate_task, model, task, limit))
        row(name, result["samples"], f"{seconds:.1f}", f"{result['score']:.1%}")


def check_equality(text: Path, data: dict[str, Path], limit: int) -> None:
    """Show that scores, perplexity and routing in f32 are those of transformers."""
    ours = MoekitLM(weights="f32", device="cpu", max_length=1024, context=4096)
    theirs = HFLM(moekit.DEFAULT_MODEL, device="cpu", dtype="float32", max_length=1024)
    header("In f32", "", "moekit", "transformers")
    for name, path in data.items():
        cells = []
        for model in (ours, theirs):
            (task,) = prepare_tasks([], {name: path}, None, False)
            subtasks = dict(sorted(task.subtasks.items())[:2])
            result = evaluate_task(model, task._replace(subtasks=subtasks), limit // len(subtasks))
            instances = [each for subtask in subtasks.values() for each in subtask.instances]
            log_likelihood = sum(instance.resps[0][0] for instance in instances)
            cells.append(f"{result['score']:.1%}; log-likelihood {log_likelihood:.3f}")
        row(f"{name}, {result['samples']} questions", *cells)

    opening = text.read_text()[:5000]
    request = SimpleNamespace(args=(opening,))
    num_tokens = len(ours.tok_encode(opening))
    log_likelihoods = [model.loglikelihood_rolling([request])[0] for model in (ours, theirs)]
    cells = [f"{np.exp(-each / num_tokens):.4f}" for each in log_likelihoods]
    row(f"Perplexity, {num_tokens:,} tokens", *cells)

    windows = list(trace_routing(ours.llm, {"": text}, WINDOW, 2 * WINDOW).windows)
    ids = [token for window in windows for token in window.tokens]
    expected = route_with_hooks(theirs.model, ids)
    is_same = np.concatenate([window.ids for window in windows]) == expected
    row("Choices that are the same, in order", f"{is_same.sum():,}", f"{is_same.size:,}")


def main() -> None:
    parts = ["routing", "mmlu", "equality"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--mmlu", type=Path, required=True, help="MMLU as its authors publish it")
    parser.add_argument("--arc", type=Path, required=True, help="ARC as its authors publish it")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    if "routing" in args.only:
        bench_routing(args.text, rounds=3)
    if "mmlu" in args.only:
        bench_mmlu(args.mmlu, limit=40)
    if "equality" in args.only:
        check_equality(args.text, {"mmlu": args.mmlu, "arc_challenge": args.arc}, limit=16)


if __name__ == "__main__":
    main()
