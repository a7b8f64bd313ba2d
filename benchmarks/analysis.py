"""Routing analysis and benchmarks on Granite beside transformers, in speed and in their results."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from lm_eval.models.huggingface import HFLM
from tables import header, row

import moekit
from moekit.evaluation.harness import MoekitLM
from moekit.evaluation.tasks import evaluate_task, prepare_tasks

WINDOW = 512


def timed(call: Callable[[], object]) -> tuple[float, object]:
    began = time.perf_counter()
    result = call()
    return time.perf_counter() - began, result


@torch.no_grad()
def hooked(model: torch.nn.Module, ids: list[int]) -> np.ndarray:
    """`[tokens, layers, chosen]`, without the head."""
    seen = []
    routers = [module for name, module in model.named_modules() if name.endswith(".router")]
    hooks = [r.register_forward_hook(lambda _, __, out: seen.append(out[2])) for r in routers]
    windows = []
    for window in torch.tensor(ids).split(WINDOW):
        model.model(window[None], use_cache=False)
        windows.append(torch.stack(seen, 1))
        seen.clear()
    for hook in hooks:
        hook.remove()
    return torch.cat(windows).numpy()


def routing_speed(text: Path, rounds: int) -> None:
    llm, length = moekit.load(device="cpu"), 16 * WINDOW
    peer = transformers.AutoModelForCausalLM.from_pretrained(moekit.DEFAULT_MODEL, dtype="bfloat16")
    ids, random = llm.tokenizer.encode(text.read_text())[:length], np.random.default_rng()

    def prefill() -> object:
        """A new first token keeps it from the cache."""
        prompts = [
            [random.integers(99, 49000), *ids[n + 1 : n + WINDOW]] for n in range(0, length, WINDOW)
        ]
        return llm.generate(prompts, max_tokens=1)

    cases = {
        "Prefill alone": prefill,
        "`routing`, with all its statistics": lambda: moekit.analysis.routing(
            llm, text, max_tokens=length
        ),
        "Hooks on transformers in bf16, with none": lambda: hooked(peer, ids),
    }
    times = np.array([[timed(case)[0] for case in cases.values()] for _ in range(rounds + 1)])[1:]
    header("Routing", "", "Tokens a second", "Of prefill")
    for name, own in zip(cases, times.T, strict=True):
        row(name, f"{length / median(own):,.0f}", f"{median(times[:, 0] / own):.0%}")


def mmlu_speed(folder: Path, limit: int) -> None:
    """One subject, since lm-eval's back end takes long."""
    header("5-shot MMLU, with defaults", "", "Questions", "Seconds", "Accuracy")
    ours = MoekitLM(device="cpu")
    for name, model in {"moekit": ours, "`hf`": HFLM(moekit.DEFAULT_MODEL, device="cpu")}.items():
        (task,) = prepare_tasks([], {"mmlu": folder}, None, False)
        task = task._replace(subtasks={"mmlu_astronomy": task.subtasks["mmlu_astronomy"]})
        seconds, result = timed(lambda: evaluate_task(model, task, limit))  # noqa: B023
        row(name, result["samples"], f"{seconds:.1f}", f"{result['score']:.1%}")


def equality(text: Path, data: dict[str, Path], limit: int) -> None:
    ours = MoekitLM(weights="f32", device="cpu", max_length=1024, context=4096)
    theirs = HFLM(moekit.DEFAULT_MODEL, device="cpu", dtype="float32", max_length=1024)
    header("In f32", "", "moekit", "transformers")
    for name, path in data.items():
        scores = []
        for model in (ours, theirs):
            (task,) = prepare_tasks([], {name: path}, None, False)
            parts = dict(sorted(task.subtasks.items())[:2])
            found = evaluate_task(model, task._replace(subtasks=parts), limit // len(parts))
            total = sum(each.resps[0][0] for part in parts.values() for each in part.instances)
            scores.append(f"{found['score']:.1%}; log-likelihood {total:.3f}")
        row(f"{name}, {found['samples']} questions", *scores)

    opening = text.read_text()[:5000]
    request = type("Request", (), {"args": (opening,)})
    tokens = len(ours.tok_encode(opening))
    perplexities = (np.exp(-m.loglikelihood_rolling([request])[0] / tokens) for m in (ours, theirs))
    row(f"Perplexity, {tokens:,} tokens", *(f"{value:.4f}" for value in perplexities))

    from moekit.analysis.traces import trace_routing

    windows = list(trace_routing(ours.llm, {"": text}, WINDOW, 2 * WINDOW).windows)
    expected = hooked(theirs.model, [token for window in windows for token in window.tokens])
    same = np.concatenate([window.ids for window in windows]) == expected
    row("Choices that are the same, in order", f"{same.sum():,}", f"{same.size:,}")


def main() -> None:
    parts = ["routing", "mmlu", "equality"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--mmlu", type=Path, required=True, help="its makers' folder")
    parser.add_argument("--arc", type=Path, required=True, help="its makers' folder")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    if "routing" in args.only:
        routing_speed(args.text, rounds=3)
    if "mmlu" in args.only:
        mmlu_speed(args.mmlu, limit=40)
    if "equality" in args.only:
        equality(args.text, {"mmlu": args.mmlu, "arc_challenge": args.arc}, limit=16)


if __name__ == "__main__":
    main()
