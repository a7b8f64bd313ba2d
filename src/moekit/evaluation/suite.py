"""The Mixtral paper's benchmarks (arXiv 2401.04088, section 3), and the scores of its Table 2."""

from typing import NamedTuple


class Benchmark(NamedTuple):
    """How to run one benchmark, and what the paper's models scored on it."""

    task: str  # Its name in lm-evaluation-harness, or in `custom_tasks`.
    folder: str  # Its folder under `lm_eval/tasks`.
    shots: int | None = 0  # None keeps the task's own number.
    metric: str = "acc"
    paper_scores: tuple[float, ...] = ()  # Percentages, in the order of `PAPER_MODELS`.


PAPER_MODELS = {
    "Mixtral 8x7B": 12.9e9,
    "Mistral 7B": 7e9,
    "Llama 2 7B": 7e9,
    "Llama 2 13B": 13e9,
    "Llama 2 70B": 70e9,
}
"""The models that the paper compares, with their numbers of active parameters."""

SUITE = {
    "mmlu": Benchmark("mmlu", "mmlu/default", 5, "acc", (70.6, 62.5, 44.4, 55.6, 69.9)),
    "hellaswag": Benchmark("hellaswag", "hellaswag", 0, "acc_norm", (84.4, 81.0, 77.1, 80.7, 85.4)),
    "winogrande": Benchmark("winogrande", "winogrande", 0, "acc", (77.2, 74.2, 69.5, 72.9, 80.4)),
    "piqa": Benchmark("piqa", "piqa", 0, "acc_norm", (83.6, 82.2, 77.9, 80.8, 82.6)),
    "siqa": Benchmark("social_iqa", "siqa"),
    "openbookqa": Benchmark("openbookqa", "openbookqa", 0, "acc_norm"),
    "arc_easy": Benchmark("arc_easy", "arc", 0, "acc_norm", (83.1, 80.5, 68.7, 75.2, 79.9)),
    "arc_challenge": Benchmark(
        "arc_challenge", "arc", 0, "acc_norm", (59.7, 54.9, 43.2, 48.8, 56.5)
    ),
    "commonsense_qa": Benchmark("commonsense_qa", "commonsense_qa"),
    "nq": Benchmark("nq_open", "nq_open", 5, "exact_match", (30.6, 23.2, 17.5, 16.7, 25.4)),
    "triviaqa": Benchmark("triviaqa", "triviaqa", 5, "exact_match", (71.5, 62.5, 56.6, 64.0, 73.0)),
    "boolq": Benchmark("boolq", "super_glue/boolq"),
    "quac": Benchmark("quac", "", 0, "f1"),
    "gsm8k": Benchmark("gsm8k", "", 8, "maj@8", (74.4, 50.0, 16.0, 34.3, 69.6)),
    "math": Benchmark("math", "", 4, "maj@4", (28.4, 12.7, 3.9, 6.0, 13.8)),
    "humaneval": Benchmark("humaneval", "", 0, "pass@1", (40.2, 26.2, 11.6, 18.9, 29.3)),
    "mbpp": Benchmark("mbpp", "", 3, "pass@1", (60.7, 50.2, 26.1, 35.4, 49.8)),
    "bbh": Benchmark("bbh_fewshot", "bbh/fewshot", 3, "exact_match"),
    "agieval": Benchmark("agieval_nous", "agieval", 3),
    **{
        f"{name}_{language}": Benchmark(
            f"{task}_{language}", f"okapi/{name}_multilingual", shots, metric
        )
        for language in ("fr", "de", "es", "it")
        for name, task, shots, metric in (
            ("arc", "arc", 0, "acc_norm"),
            ("hellaswag", "hellaswag", 0, "acc_norm"),
            ("mmlu", "m_mmlu", 5, "acc"),
        )
    },
}
CODE_EXECUTION_TASKS = ("humaneval", "mbpp")
