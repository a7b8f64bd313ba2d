"""Running benchmarks through lm-evaluation-harness, with data from the hub or from local files."""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from moekit.errors import MoekitError, require_extra
from moekit.evaluation.custom_tasks import CUSTOM_TASKS, build_task_config, program_passes
from moekit.evaluation.local_data import (
    Rows,
    list_table_files,
    read_splits,
    select_eval_and_fewshot_rows,
)
from moekit.evaluation.suite import CODE_EXECUTION_TASKS, PAPER_MODELS, SUITE, Benchmark
from moekit.llm import LLM
from moekit.model.transformer import count_parameters

logger = logging.getLogger(__name__)

Paths = Mapping[str, str | os.PathLike[str]]


class PreparedTask(NamedTuple):
    """A benchmark whose data has been loaded."""

    name: str
    benchmark: Benchmark
    subtasks: dict[str, Any]  # The harness's task objects, such as one for each subject of MMLU.
    runs_code: bool


def tasks(
    llm: LLM,
    names: Sequence[str] = (),
    *,
    data: Paths | None = None,
    limit: int | None = None,
    shots: int | None = None,
    run_code: bool = False,
) -> dict[str, Any]:
    """Run the benchmarks in `names` and those that `data` gives local files for.

    With neither, run the Mixtral paper's suite. `limit` takes the first questions of each subtask,
    such as each subject of MMLU.
    """
    return run_tasks(llm, prepare_tasks(names, data or {}, shots, run_code), limit)


def prepare_tasks(
    names: Sequence[str], data: Paths, shots: int | None, run_code: bool
) -> list[PreparedTask]:
    """Load every benchmark's data, so that errors show before a model is loaded."""
    with require_extra("eval"):
        import lm_eval  # noqa: F401

    selected = list(dict.fromkeys([*names, *data]))
    if not selected:
        left_out = ["quac", *(() if run_code else CODE_EXECUTION_TASKS)]
        logger.info(f"Leaving out {', '.join(left_out)}: quac needs --data, and code --run-code.")
        selected = [name for name in SUITE if name not in left_out]
    if not run_code and (unsafe := [name for name in selected if name in CODE_EXECUTION_TASKS]):
        raise MoekitError(
            f"{unsafe[0]} runs the code that the model writes, with your rights. "
            "Add --run-code, best in a container."
        )
    if set(selected) & set(CODE_EXECUTION_TASKS):
        program_passes("")  # This raises early if programs cannot run here.
    prepared = []
    for name in selected:
        benchmark = SUITE.get(name, Benchmark(name, "", None, ""))
        benchmark = benchmark if shots is None else benchmark._replace(shots=shots)
        path = Path(data[name]).expanduser() if name in data else None
        with _explain_load_errors(name, path):
            if name in CUSTOM_TASKS:
                subtasks = _load_custom_task(name, benchmark, path)
            else:
                subtasks = _load_harness_task(benchmark, path)
        if not run_code and any(getattr(task, "UNSAFE_CODE", False) for task in subtasks.values()):
            raise MoekitError(f"{name} runs the code that the model writes. Add --run-code.")
        prepared.append(PreparedTask(name, benchmark, subtasks, run_code))
    return prepared


def run_tasks(llm: LLM, prepared: Sequence[PreparedTask], limit: int | None) -> dict[str, Any]:
    """Evaluate a model on prepared benchmarks."""
    from moekit.evaluation.harness import MoekitLM

    model = MoekitLM(llm)
    scores = {}
    for task in prepared:
        model.num_truncated = 0
        scores[task.name] = evaluate_task(model, task, limit) | {"prompts_cut": model.num_truncated}
    _, num_active_parameters = count_parameters(llm.config)
    return llm.model_info | {"active_parameters": num_active_parameters, "tasks": scores}


def evaluate_task(model: Any, prepared: PreparedTask, limit: int | None) -> dict[str, Any]:
    """Evaluate any of the harness's models. Subtasks are weighted by their numbers of samples."""
    from lm_eval import evaluate

    name, benchmark, subtasks, runs_code = prepared
    logger.info(f"Running {name}…")
    with _silence_harness():
        raw = evaluate(
            model,
            {"tasks": subtasks},
            limit,
            bootstrap_iters=1,
            log_samples=False,
            confirm_run_unsafe_code=runs_code,
        )
    scores = {}
    for subtask in subtasks:
        results = raw["results"][subtask]
        # The harness's keys are "metric,filter". The first stands in if ours is missing.
        keys = [key for key in results if "," in key and "_stderr" not in key]
        key = next((key for key in keys if key.startswith(f"{benchmark.metric},")), keys[0])
        scores[subtask] = {
            "score": float(results[key]),
            "samples": raw["n-samples"][subtask]["effective"],
        }
    num_samples = sum(entry["samples"] for entry in scores.values())
    mean = sum(entry["score"] * entry["samples"] for entry in scores.values()) / num_samples
    is_proportion = 0 <= mean <= 1 and "perplexity" not in key
    paper_scores = zip(PAPER_MODELS, benchmark.paper_scores, strict=False)
    return {
        "score": mean,
        "interval": _wilson_interval(mean, num_samples) if is_proportion else None,
        "metric": key.partition(",")[0],
        "shots": max(benchmark.shots or 0, *(raw["n-shot"].get(task) or 0 for task in subtasks)),
        "samples": num_samples,
        "parts": scores,
        "paper": {paper_model: percent / 100 for paper_model, percent in paper_scores},
    }


def _wilson_interval(rate: float, num_samples: int) -> list[float]:
    """Return the 95% Wilson score interval of a proportion."""
    z2_over_n = 1.96**2 / num_samples
    half = math.sqrt(z2_over_n * rate * (1 - rate) + z2_over_n**2 / 4)
    return [(rate + z2_over_n / 2 + sign * half) / (1 + z2_over_n) for sign in (-1, 1)]


def _load_custom_task(name: str, benchmark: Benchmark, path: Path | None) -> dict[str, Any]:
    import datasets
    from lm_eval.api.task import ConfigurableTask

    splits: dict[str, Rows] = {}
    if path:
        splits = read_splits(path)
    elif hub_datasets := CUSTOM_TASKS[name].hub_datasets:
        for dataset, subset in hub_datasets:
            for split, rows in datasets.load_dataset(dataset, subset).items():
                splits.setdefault(split, []).extend(rows)
    else:
        raise MoekitError(f"{name} needs its original file. Add --data {name}=FILE.")
    config = build_task_config(name, splits, benchmark.shots or 0, benchmark.metric)
    return {config["task"]: ConfigurableTask(config=config)}


def _load_harness_task(benchmark: Benchmark, path: Path | None) -> dict[str, Any]:
    import lm_eval.tasks
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks._yaml_loader import load_yaml

    # Index only one folder, since indexing all of the harness's thousands of tasks is slow.
    folder = Path(lm_eval.tasks.__path__[0]) / benchmark.folder
    manager = lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False)
    if benchmark.task not in manager.task_index:
        raise MoekitError(
            f"Unknown task {benchmark.task!r}. Use any of lm-eval's, or {', '.join(SUITE)}."
        )
    if path is None:
        subtasks = manager.load([benchmark.task])["tasks"]
    else:
        subtasks = {}
        leaves = list(_iter_leaf_tasks(manager.task_index, benchmark.task))
        for leaf in leaves:
            config = load_yaml(manager.task_index[leaf].yaml_path)
            splits = read_splits(path, config.get("dataset_name") or leaf.partition("_")[2])
            if not splits and len(leaves) == 1 and not _is_other_arc_set(leaf, path):
                splits = read_splits(path)
            if splits:
                config = _with_local_data(config, splits, benchmark.shots)
                subtasks[leaf] = ConfigurableTask(config=config)
    if not subtasks:
        raise MoekitError(
            f"{path} has no data for {benchmark.task}. Name each file after its subset."
        )
    for task in subtasks.values():
        default_shots = task.get_config("num_fewshot") or 0
        task.set_config(
            "num_fewshot", default_shots if benchmark.shots is None else benchmark.shots
        )
        task.set_fewshot_seed(1234)  # This is the harness's default.
    return dict(subtasks)


def _is_other_arc_set(task: str, path: Path) -> bool:
    """Return whether `path` holds ARC's other set. Only file names tell the two sets apart."""
    other = {"arc_easy": "challenge", "arc_challenge": "easy"}.get(task)
    return other is not None and any(other in file.name.lower() for file in list_table_files(path))


def _iter_leaf_tasks(index: Mapping[str, Any], name: str) -> Iterator[str]:
    """Yield the tasks under one of the harness's groups or tags, or else the task itself."""
    entry = index[name]
    if entry.kind.name not in ("GROUP", "TAG"):
        yield name
        return
    children = sorted(entry.tags) if entry.kind.name == "TAG" else entry.cfg["task"]
    for child in children:
        child_name = child if isinstance(child, str) else child.get("group") or child["task"]
        yield from _iter_leaf_tasks(index, child_name)


def _with_local_data(
    config: dict[str, Any], splits: dict[str, Rows], shots: int | None
) -> dict[str, Any]:
    """Return a task's config, changed to read `splits` and not the hub."""
    import datasets

    if shots is None:
        shots = config.get("num_fewshot") or 0
    has_test_labels = config.get("test_split") == "test"
    scored, examples = select_eval_and_fewshot_rows(splits, shots, has_test_labels)
    tables = {
        "test": datasets.Dataset.from_list(scored),
        "shots": datasets.Dataset.from_list(examples),
    }
    return config | {
        "test_split": "test",
        "fewshot_split": "test" if scored is examples else "shots",
        "training_split": None,
        "validation_split": None,
        "custom_dataset": lambda **_: datasets.DatasetDict(tables),
        "tag": None,
    }


@contextmanager
def _silence_harness() -> Iterator[None]:
    harness_logger = logging.getLogger("lm_eval")
    level = harness_logger.level
    harness_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        harness_logger.setLevel(level)


@contextmanager
def _explain_load_errors(name: str, path: Path | None) -> Iterator[None]:
    """Silence the harness, and turn any failure to load a task into a one-line error."""
    try:
        with _silence_harness():
            yield
    except MoekitError as error:
        raise MoekitError(f"{name}: {error}") from None
    except Exception as error:  # The harness and `datasets` may raise anything.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
        if path:
            raise MoekitError(
                f"{path} does not hold {name} ({cause:.200}). Check its fields."
            ) from error
        raise MoekitError(f"Cannot fetch {name} ({cause:.200}). Add --data {name}=PATH.") from error
