"""A routing report: its numbers, and one self-contained page."""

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

SAMPLE_TOKENS, SAMPLE_CHOICES = 1024, 400_000
"""The most of each domain's text that the page shows, and of all its tokens' choices together."""

Source = LLM | str | os.PathLike[str]
"""A model, or a saved trace."""


@dataclass(frozen=True)
class Report:
    numbers: dict[str, Any]  # as in JSON
    samples: list[dict[str, Any]]

    def html(self) -> str:
        from jinja2 import Template

        with require_extra("analysis"):
            from plotly.offline import get_plotlyjs

        shown = self.numbers | {"coactivation": np.round(self.numbers["coactivation"], 2).tolist()}
        # Users' text travels only in here, and the page never treats it as markup.
        data = gzip.compress(json.dumps([shown, self.samples], separators=(",", ":")).encode(), 6)
        page, script = (
            (files(__package__) / "page" / f"report.{kind}").read_text("utf-8")
            for kind in ("html", "js")
        )
        return Template(page).render(
            plotly=get_plotlyjs(), script=script, data=base64.b64encode(data).decode()
        )


def domains_of(
    data: Mapping[str, DatasetLike] | Sequence[DatasetLike] | str | os.PathLike[str],
) -> dict[str, DatasetLike]:
    """Files are named by their stems, unless two would then be named alike."""
    if isinstance(data, Mapping):
        return dict(data)
    sources = [data] if isinstance(data, str | os.PathLike) else list(data)
    for names in (
        [Path(get_dataset_name(each)).absolute().stem for each in sources],
        [*map(get_dataset_name, sources)],
    ):
        if sources and len(set(names)) == len(sources):
            return dict(zip(names, sources, strict=True))
    raise MoekitError(
        "Give one or more different files, or a dict from a domain's name to its data."
    )


def routing(
    source: Source,
    data: Mapping[str, DatasetLike] | Sequence[DatasetLike] | str | os.PathLike[str] = (),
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
    """What the routers do with each domain, of which `max_tokens` are read at most."""

    def traced(each: Source) -> Trace:
        if isinstance(each, LLM):
            return trace_routing(each, domains, window, max_tokens)
        return read_trace(Path(each))

    reads_data = any(isinstance(each, LLM) for each in (source, against))
    domains = {
        name: DatasetReader.from_data(each, columns, ignore_columns)
        for name, each in (domains_of(data) if reads_data else {}).items()
    }
    if (window or max_tokens) and not reads_data:
        raise MoekitError("A saved trace has its own windows. Leave out --window and --max-tokens.")
    ours, theirs = traced(source), None if against is None else traced(against)
    setting, windows = tee_to_file(ours, Path(save_trace), overwrite) if save_trace else ours
    statistics, sample = RoutingStatistics(setting), TextSampleCollector(setting)
    comparison = theirs and RoutingComparison(setting, theirs.metadata)
    for one, other in zip_longest(windows, theirs.windows if theirs else ()):
        if comparison:
            comparison.add(one, other)
        statistics.add(one)
        sample.add(one, other)
        advance(len(one.tokens))
    shape = {name: getattr(setting, name) for name in ("window", "layers", "experts", "chosen")}
    numbers = setting.identity | shape | statistics.summarize()
    numbers |= {"comparison": comparison.summarize()} if comparison else {}
    return Report(to_jsonable(numbers), to_jsonable(sample.domains))


class TextSampleCollector:
    """The opening of each domain."""

    def __init__(self, setting: TraceMetadata) -> None:
        choices = len(setting.domains) * len(setting.layers) * setting.chosen
        self._most, self._pieces = min(SAMPLE_TOKENS, SAMPLE_CHOICES // choices), setting.pieces
        self.domains: list[dict[str, Any]] = [
            {"texts": [], "ids": [], "gates": [], "other": [], "starts": []}
            for _ in setting.domains
        ]

    def add(self, window: TraceWindow, other: TraceWindow | None) -> None:
        kept = self.domains[window.domain]
        if room := self._most - len(kept["texts"]):
            # A character that is split over tokens goes to the last of them.
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            kept["starts"].append(len(kept["texts"]))
            kept["texts"] += [
                decoder.decode(self._pieces[t]) for t in window.tokens[:room].tolist()
            ]
            kept["ids"] += [*window.ids[:room]]
            kept["gates"] += [*window.gates[:room].astype(float).round(2)]
            kept["other"] += [*other.ids[:room, :, 0]] if other else []


def to_jsonable(value: Any) -> Any:
    """For JSON: lists for arrays, five decimals, and null for what is not known."""
    if isinstance(value, dict):
        return {key: to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_jsonable(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | float):
        rounded = np.asarray(value).round(5)
        unknown, cells = np.isnan(rounded), np.asarray(rounded, object)
        cells[unknown] = None
        return cells.tolist()
    return value
