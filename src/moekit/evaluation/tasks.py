"""Benchmarks through lm-evaluation-harness, with data from the hub or from local files."""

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
    name: str
    benchmark: Benchmark
    subtasks: dict[str, Any]  # the harness's tasks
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
    """By default, those that `data` has files for, or else the whole suite of the Mixtral paper.

    `limit` takes the first so many questions of each part, such as each subject of MMLU.
    """
    return run_tasks(llm, prepare_tasks(names, data or {}, shots, run_code), limit)


def prepare_tasks(
    names: Sequence[str], data: Paths, shots: int | None, run_code: bool
) -> list[PreparedTask]:
    """Reads all the data, so that any fault shows before a model loads."""
    with require_extra("eval"):
        import lm_eval  # noqa: F401

    wanted = list(dict.fromkeys([*names, *data]))
    if not wanted:
        left_out = ["quac", *(() if run_code else CODE_EXECUTION_TASKS)]
        logger.info(f"Leaving out {', '.join(left_out)}: quac needs --data, and code --run-code.")
        wanted = [name for name in SUITE if name not in left_out]
    if not run_code and (unsafe := [name for name in wanted if name in CODE_EXECUTION_TASKS]):
        raise MoekitError(
            f"{unsafe[0]} runs the code that the model writes, with your rights. "
            "Add --run-code, best in a container."
        )
    if set(wanted) & set(CODE_EXECUTION_TASKS):
        program_passes("")  # which raises now, if no program can run here
    prepared = []
    for name in wanted:
        benchmark = SUITE.get(name, Benchmark(name, "", None, ""))
        benchmark = benchmark if shots is None else benchmark._replace(shots=shots)
        path = Path(data[name]).expanduser() if name in data else None
        with _explaining(name, path):
            parts = (
                _own(name, benchmark, path) if name in CUSTOM_TASKS else _theirs(benchmark, path)
            )
        if not run_code and any(getattr(task, "UNSAFE_CODE", False) for task in parts.values()):
            raise MoekitError(f"{name} runs the code that the model writes. Add --run-code.")
        prepared.append(PreparedTask(name, benchmark, parts, run_code))
    return prepared


def run_tasks(llm: LLM, prepared: Sequence[PreparedTask], limit: int | None) -> dict[str, Any]:
    from moekit.evaluation.harness import MoekitLM

    model = MoekitLM(llm)
    scores = {}
    for each in prepared:
        model.num_truncated = 0
        scores[each.name] = evaluate_task(model, each, limit) | {"prompts_cut": model.num_truncated}
    return llm.model_info | {"active_parameters": count_parameters(llm.config)[1], "tasks": scores}


def evaluate_task(model: Any, prepared: PreparedTask, limit: int | None) -> dict[str, Any]:
    """With any model of the harness. Parts count by their sizes."""
    from lm_eval import evaluate

    name, benchmark, parts, runs_code = prepared
    logger.info(f"Running {name}…")
    with _quiet():
        raw = evaluate(
            model,
            {"tasks": parts},
            limit,
            bootstrap_iters=1,
            log_samples=False,
            confirm_run_unsafe_code=runs_code,
        )
    found = {}
    for part in parts:
        results, count = raw["results"][part], raw["n-samples"][part]["effective"]
        keys = [key for key in results if "," in key and "_stderr" not in key]
        key = next((key for key in keys if key.startswith(f"{benchmark.metric},")), keys[0])
        found[part] = {"score": float(results[key]), "samples": count}
    samples = sum(each["samples"] for each in found.values())
    mean = sum(each["score"] * each["samples"] for each in found.values()) / samples
    return {
        "score": mean,
        "interval": _wilson(mean, samples) if 0 <= mean <= 1 and "perplexity" not in key else None,
        "metric": key.partition(",")[0],
        "shots": max(benchmark.shots or 0, *(raw["n-shot"].get(part) or 0 for part in parts)),
        "samples": samples,
        "parts": found,
        "paper": {m: s / 100 for m, s in zip(PAPER_MODELS, benchmark.paper_scores, strict=False)},
    }


def _wilson(rate: float, count: int) -> list[float]:
    """The 95% interval of a share."""
    pull = 1.96**2 / count
    half = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    return [(rate + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1)]


def _own(name: str, benchmark: Benchmark, path: Path | None) -> dict[str, Any]:
    import datasets
    from lm_eval.api.task import ConfigurableTask

    splits: dict[str, Rows] = read_splits(path) if path else {}
    if not path and not CUSTOM_TASKS[name].hub_datasets:
        raise MoekitError(f"{name} needs its makers' file. Add --data {name}=FILE.")
    for source in () if path else CUSTOM_TASKS[name].hub_datasets:
        for split, rows in datasets.load_dataset(*source).items():
            splits.setdefault(split, []).extend(rows)
    config = build_task_config(name, splits, benchmark.shots or 0, benchmark.metric)
    return {config["task"]: ConfigurableTask(config=config)}


def _theirs(benchmark: Benchmark, path: Path | None) -> dict[str, Any]:
    import lm_eval.tasks
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks._yaml_loader import load_yaml

    # Indexing all of its thousands of tasks takes a while.
    folder = Path(lm_eval.tasks.__path__[0]) / benchmark.folder
    manager = lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False)
    if benchmark.task not in manager.task_index:
        raise MoekitError(
            f"Unknown task {benchmark.task!r}. Use any of lm-eval's, or {', '.join(SUITE)}."
        )
    parts = {} if path else manager.load([benchmark.task])["tasks"]
    leaves = [*_iter_leaf_tasks(manager.task_index, benchmark.task)] if path else []
    for leaf in leaves:
        assert path is not None
        config = load_yaml(manager.task_index[leaf].yaml_path)
        splits = read_splits(path, config.get("dataset_name") or leaf.partition("_")[2])
        if splits := splits or (
            read_splits(path) if len(leaves) == 1 and not _is_its_twin(leaf, path) else {}
        ):
            parts[leaf] = ConfigurableTask(config=_with_data(config, splits, benchmark.shots))
    if not parts:
        raise MoekitError(
            f"{path} has no data for {benchmark.task}. Name each file after its subset."
        )
    for task in parts.values():
        own = task.get_config("num_fewshot") or 0
        task.set_config("num_fewshot", own if benchmark.shots is None else benchmark.shots)
        task.set_fewshot_seed(1234)  # the harness's default
    return dict(parts)


def _is_its_twin(task: str, path: Path) -> bool:
    """ARC's two sets have the same fields, and only their names tell them apart."""
    other = {"arc_easy": "challenge", "arc_challenge": "easy"}.get(task)
    return other is not None and any(other in file.name.lower() for file in list_table_files(path))


def _iter_leaf_tasks(index: Mapping[str, Any], name: str) -> Iterator[str]:
    entry = index[name]
    if entry.kind.name not in ("GROUP", "TAG"):
        yield name
        return
    for child in sorted(entry.tags) if entry.kind.name == "TAG" else entry.cfg["task"]:
        yield from _iter_leaf_tasks(
            index, child if isinstance(child, str) else child.get("group") or child["task"]
        )


def _with_data(
    config: dict[str, Any], splits: dict[str, Rows], shots: int | None
) -> dict[str, Any]:
    import datasets

    shots = config.get("num_fewshot") or 0 if shots is None else shots
    scored, examples = select_eval_and_fewshot_rows(
        splits, shots, config.get("test_split") == "test"
    )
    data = {"test": scored, "shots": examples}
    tables = {split: datasets.Dataset.from_list(rows) for split, rows in data.items()}
    roles: dict[str, Any] = {
        "test_split": "test",
        "fewshot_split": "shots" if scored is not examples else "test",
    }
    roles |= dict.fromkeys(("training_split", "validation_split"))
    return (
        config | roles | {"custom_dataset": lambda **_: datasets.DatasetDict(tables), "tag": None}
    )


@contextmanager
def _quiet() -> Iterator[None]:
    harness_logger = logging.getLogger("lm_eval")
    level = harness_logger.level
    harness_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        harness_logger.setLevel(level)


@contextmanager
def _explaining(name: str, path: Path | None) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except MoekitError as error:
        raise MoekitError(f"{name}: {error}") from None
    except Exception as error:  # the harness and datasets raise whatever they meet
        cause = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
        if path:
            raise MoekitError(
                f"{path} does not hold {name} ({cause:.200}). Check its fields."
            ) from error
        raise MoekitError(f"Cannot fetch {name} ({cause:.200}). Add --data {name}=PATH.") from error
