"""The routing report, as JSON data and as one self-contained HTML page."""

import base64
import codecs
import gzip
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from moekit.analysis.statistics import RoutingComparison, RoutingStatistics
from moekit.analysis.traces import (
    Trace,
    TraceMetadata,
    TraceWindow,
    read_trace,
    tee_to_file,
    trace_routing,
)
from moekit.data.columns import ColumnMap, ColumnNames
from moekit.data.reader import DatasetLike, DatasetReader, get_dataset_name
from moekit.errors import MoekitError, require_extra
from moekit.llm import LLM

MAX_SAMPLE_TOKENS = 1024
"""The page shows at most this many tokens of each domain."""

MAX_SAMPLE_CHOICES = 400_000
"""The page holds at most this many expert choices, over all domains, tokens and layers."""

Source = LLM | str | os.PathLike[str]
"""A model, or the path of a saved trace."""

Domains = Mapping[str, DatasetLike] | Sequence[DatasetLike] | str | os.PathLike[str]
"""A dataset for each domain: by name, as a list, or as a single path."""


@dataclass(frozen=True)
class Report:
    """The result of `routing`."""

    numbers: dict[str, Any]  # The statistics, which `--json` prints.
    samples: list[dict[str, Any]]  # The first tokens of each domain, with their routing.

    def html(self) -> str:
        """Return the page, with its data and scripts inline."""
        from jinja2 import Template

        with require_extra("analysis"):
            from plotly.offline import get_plotlyjs

        shown = self.numbers | {"coactivation": np.round(self.numbers["coactivation"], 2).tolist()}
        # Users' text reaches the page only in this blob, and is never treated as markup.
        data = gzip.compress(json.dumps([shown, self.samples], separators=(",", ":")).encode(), 6)
        folder = files(__package__) / "page"
        page = (folder / "report.html").read_text("utf-8")
        script = (folder / "report.js").read_text("utf-8")
        return Template(page).render(
            plotly=get_plotlyjs(), script=script, data=base64.b64encode(data).decode()
        )


def name_domains(data: Domains) -> dict[str, DatasetLike]:
    """Return each domain's data by name. A file is named by its stem, unless two stems collide."""
    if isinstance(data, Mapping):
        return dict(data)
    sources = [data] if isinstance(data, str | os.PathLike) else list(data)
    full_names = [get_dataset_name(source) for source in sources]
    stems = [Path(name).absolute().stem for name in full_names]
    for names in (stems, full_names):
        if sources and len(set(names)) == len(sources):
            return dict(zip(names, sources, strict=True))
    raise MoekitError(
        "Give one or more different files, or a dict from a domain's name to its data."
    )


def routing(
    source: Source,
    data: Domains = (),
    *,
    window: int | None = None,
    max_tokens: int | None = None,
    against: Source | None = None,
    save_trace: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    columns: ColumnMap | None = None,
    ignore_columns: ColumnNames | None = None,
    advance: Callable[[int], object] = lambda _: None,
) -> Report:
    """Report how a model routes each domain of `data`, reading up to `max_tokens` of each.

    `source` and `against` are models or saved traces. With `against`, the report also compares the
    two. `advance` is called with the number of tokens in each window.
    """
    domains = {}
    if isinstance(source, LLM) or isinstance(against, LLM):
        domains = {
            name: DatasetReader.from_data(dataset, columns, ignore_columns)
            for name, dataset in name_domains(data).items()
        }
    elif window or max_tokens:
        raise MoekitError("A saved trace has its own windows. Leave out --window and --max-tokens.")

    def open_trace(model_or_path: Source) -> Trace:
        if isinstance(model_or_path, LLM):
            return trace_routing(model_or_path, domains, window, max_tokens)
        return read_trace(Path(model_or_path))

    trace = open_trace(source)
    other = None if against is None else open_trace(against)
    if save_trace:
        trace = tee_to_file(trace, Path(save_trace), overwrite)
    metadata = trace.metadata
    statistics = RoutingStatistics(metadata)
    samples = TextSampleCollector(metadata)
    comparison = RoutingComparison(metadata, other.metadata) if other else None
    for current, other_window in zip_longest(trace.windows, other.windows if other else ()):
        if comparison:
            comparison.add(current, other_window)
        statistics.add(current)
        samples.add(current, other_window)
        advance(len(current.tokens))

    sizes = {name: getattr(metadata, name) for name in ("window", "layers", "experts", "chosen")}
    numbers = metadata.identity | sizes | statistics.summarize()
    if comparison:
        numbers["comparison"] = comparison.summarize()
    return Report(to_jsonable(numbers), to_jsonable(samples.domains))


class TextSampleCollector:
    """Collects the first tokens of each domain with their routing, for the page to show."""

    def __init__(self, metadata: TraceMetadata) -> None:
        num_choices = len(metadata.domains) * len(metadata.layers) * metadata.chosen
        self._max_tokens = min(MAX_SAMPLE_TOKENS, MAX_SAMPLE_CHOICES // num_choices)
        self._token_bytes = metadata.pieces
        # `other` is the other trace's first choices, and `starts` is where each window begins.
        self.domains: list[dict[str, Any]] = [
            {"texts": [], "ids": [], "gates": [], "other": [], "starts": []}
            for _ in metadata.domains
        ]

    def add(self, window: TraceWindow, other: TraceWindow | None) -> None:
        sample = self.domains[window.domain]
        room = self._max_tokens - len(sample["texts"])
        if not room:
            return
        # A character that spans several tokens is shown with the last of them.
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        tokens = window.tokens[:room].tolist()
        sample["starts"].append(len(sample["texts"]))
        sample["texts"].extend(decoder.decode(self._token_bytes[token]) for token in tokens)
        sample["ids"].extend(window.ids[:room])
        sample["gates"].extend(window.gates[:room].astype(float).round(2))
        if other:
            sample["other"].extend(other.ids[:room, :, 0])


def to_jsonable(value: Any) -> Any:
    """Convert arrays to lists, round floats to five decimals, and replace NaN with None."""
    if isinstance(value, dict):
        return {key: to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_jsonable(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | float):
        rounded = np.asarray(value).round(5)
        cells = np.asarray(rounded, object)
        cells[np.isnan(rounded)] = None
        return cells.tolist()
    return value
