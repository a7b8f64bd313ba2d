"""A run's data: read and checked before it starts, split, and dealt into steps."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from moekit import console, hardware
from moekit.errors import MoekitError
from moekit.text.columns import Columns
from moekit.text.layouts import Dialogue
from moekit.text.records import (
    Data,
    DatasetReader,
    Document,
    name_of,
    naming,
    require_mapped_columns,
)
from moekit.training.encoding import Encoder, Example
from moekit.training.store import Store

MOST_HELD_OUT = 200
RECORDS_AT_ONCE = 128


class Corpus:
    """One source of data. `weight` is how often an epoch goes through it."""

    def __init__(
        self,
        data: Data,
        weight: float = 1.0,
        columns: Columns | None = None,
        for_training: bool = True,
    ) -> None:
        self.data, self.weight = data, weight
        self.reader = DatasetReader(data, columns, for_training)

    def documents(self) -> Iterator[str]:
        return (document.text for _, document in self.reader.documents())


def corpora_of(given: Any, columns: Columns, for_training: bool) -> list[Corpus]:
    """One source or a list of them, each as `data`, `"name=weight"` or `(data, weight)`."""

    def corpus(item: Any) -> Corpus:
        if isinstance(item, str) and "=" in item and not os.path.exists(item):  # noqa: PTH110
            item = tuple(item.rsplit("=", 1))
        if not isinstance(item, tuple) or all(isinstance(each, Mapping) for each in item):
            return Corpus(item, 1.0, columns, for_training)
        with suppress(ValueError, TypeError):
            data, weight = item
            if 0 < float(weight) <= 1000:
                return Corpus(data, float(weight), columns, for_training)
        raise MoekitError(f"The weight of {name_of(item[0])} is {item[-1]}. Give up to 1,000.")

    is_list = isinstance(given, list) and len(given) > 0 and not isinstance(given[0], Mapping)
    return [corpus(item) for item in (given if is_list else [given])]


class Examples:
    """Which examples a step gets follows from the seed alone, so resuming needs no state."""

    def __init__(
        self,
        task: str,
        encoder: Encoder,
        corpora: Sequence[Corpus],
        for_evaluation: Sequence[Corpus],
        held_out: float,
        seed: int,
    ) -> None:
        self.store, self._task, self._encoder, self._seed = Store(), task, encoder, seed
        spans = [self._read(corpus) for corpus in corpora]
        everything = np.arange(len(self.store))
        if for_evaluation:
            self.held_out = np.concatenate([self._read(corpus) for corpus in for_evaluation])
            groups = np.array(self.store.groups)
            if shared := np.isin(groups[self.held_out], groups[everything]).sum():
                console.note(
                    f"{shared:,} of --eval-data's {len(self.held_out):,} examples have the same "
                    "prompt or text as one in --data, so the scores may be too good."
                )
        else:
            self.held_out = self._split(everything, held_out)
        require_mapped_columns([corpus.reader for corpus in (*corpora, *for_evaluation)])
        kept = [np.setdiff1d(span, self.held_out) for span in spans]
        self._mixture = [(each, corpus.weight) for each, corpus in zip(kept, corpora, strict=True)]
        self._epoch = 0, self._order(0)
        self.per_epoch = len(self._epoch[1])
        lengths = self.store.lengths
        self.longest = int(lengths.max())
        tokens = [round(lengths[each].sum() * weight) for each, weight in self._mixture]
        self.tokens_per_epoch = sum(tokens)
        self.shares = [
            (name_of(corpus.data), count / sum(tokens))
            for corpus, count in zip(corpora, tokens, strict=True)
        ]

    @property
    def fingerprint(self) -> list[object]:
        """Of the tokens, and of how they are shared out."""
        mixture = [[len(each), weight] for each, weight in self._mixture]
        return [self.store.fingerprint, mixture, len(self.held_out)]

    def indices(self, start: int, stop: int) -> list[int]:
        """A stretch of the endless order in which examples are trained on."""
        result = []
        for position in range(start, stop):
            epoch, within = divmod(position, self.per_epoch)
            if epoch != self._epoch[0]:
                self._epoch = epoch, self._order(epoch)
            result.append(int(self._epoch[1][within]))
        return result

    def __getitem__(self, index: int) -> Example:
        return self.store[index]

    def _order(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self._seed, epoch])
        repeated = [
            np.resize(random.permutation(each), math.ceil(len(each) * weight))
            for each, weight in self._mixture
        ]
        return random.permutation(np.concatenate(repeated))

    def _split(self, indices: np.ndarray, share: float) -> np.ndarray:
        """Whole groups, in the order of their hashes, as far as they fit in the share."""
        groups, room = np.asarray(self.store.groups), min(int(share * len(indices)), MOST_HELD_OUT)
        keys, counts = np.unique(groups, return_counts=True)
        keys, counts = keys[counts <= room], counts[counts <= room]
        chosen = indices[np.isin(groups, keys[counts.cumsum() <= room])]
        return chosen[groups[chosen].argsort(kind="stable")]

    def _read(self, corpus: Corpus) -> np.ndarray:
        store, encoder, name = self.store, self._encoder, name_of(corpus.data)
        first, before = len(store), store.tokens
        encoder.notes.clear()
        if self._task == "train":
            self._write_text(corpus.reader.documents())
            store.cut_windows(before, encoder.context)
        elif self._task == "dpo":
            for place, sides in corpus.reader.preferences(encoder.is_rendered):
                with naming(place):
                    store.extend(sides[0].opening, encoder.pair(sides))
        else:
            for place, source in corpus.reader.examples(encoder.is_rendered):
                opening = source.opening if isinstance(source, Dialogue) else source.text
                with naming(place):
                    store.extend(opening, encoder.answers(source))
        notes = "".join(f"; {count:,} {what}" for what, count in encoder.notes.items() if count)
        if len(store) == first:
            raise MoekitError(f"{name} has nothing to train on{notes}. Check the data.")
        unit = {"train": "window", "sft": "example", "dpo": "pair"}[self._task]
        kept = f"{len(store) - first:,} {unit}{'s' * (len(store) - first > 1)}"
        console.note(f"{name}: {kept}, {store.tokens - before:,} tokens{notes}")
        return np.arange(first, len(store))

    def _write_text(self, documents: Iterator[tuple[str, Document]]) -> None:
        def encoded(place: str, document: Document) -> np.ndarray:
            with naming(place):
                return self._encoder.text(document)

        with ThreadPoolExecutor(hardware.usable_cores()) as pool:
            while some := list(islice(documents, RECORDS_AT_ONCE)):
                for ids in pool.map(encoded, *zip(*some, strict=True)):
                    self.store.write(ids)
                    self._encoder.notes["skipped as empty"] += not len(ids)
