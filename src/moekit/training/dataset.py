"""A run's data: read and checked before it starts, split, and dealt into steps."""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from moekit.data.columns import ColumnOptions
from moekit.data.dataset_formats import Conversation
from moekit.data.reader import (
    DatasetLike,
    DatasetReader,
    Document,
    get_dataset_name,
    locate_errors,
    require_mapped_columns,
)
from moekit.errors import MoekitError
from moekit.training.encoding import Example, ExampleEncoder
from moekit.training.token_store import TokenStore
from moekit.utils import hardware

logger = logging.getLogger(__name__)

MOST_HELD_OUT = 200
RECORDS_AT_ONCE = 128


class Corpus:
    """One source of data. `weight` is how often an epoch goes through it."""

    def __init__(
        self,
        data: DatasetLike,
        weight: float = 1.0,
        columns: ColumnOptions | None = None,
        for_training: bool = True,
    ) -> None:
        self.data, self.weight = data, weight
        self.reader = DatasetReader(data, columns, for_training)

    def iter_texts(self) -> Iterator[str]:
        return (document.text for _, document in self.reader.iter_documents())


def parse_corpora(given: Any, columns: ColumnOptions, for_training: bool) -> list[Corpus]:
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
        raise MoekitError(
            f"The weight of {get_dataset_name(item[0])} is {item[-1]}. Give up to 1,000."
        )

    is_list = isinstance(given, list) and len(given) > 0 and not isinstance(given[0], Mapping)
    return [corpus(item) for item in (given if is_list else [given])]


class TrainingDataset:
    """Which examples a step gets follows from the seed alone, so resuming needs no state."""

    def __init__(
        self,
        task: str,
        encoder: ExampleEncoder,
        corpora: Sequence[Corpus],
        for_evaluation: Sequence[Corpus],
        held_out: float,
        seed: int,
    ) -> None:
        self.store, self._task, self._encoder, self._seed = TokenStore(), task, encoder, seed
        spans = [self._read(corpus) for corpus in corpora]
        everything = np.arange(len(self.store))
        if for_evaluation:
            self.eval_indices = np.concatenate([self._read(corpus) for corpus in for_evaluation])
            groups = np.array(self.store.group_hashes)
            if shared := np.isin(groups[self.eval_indices], groups[everything]).sum():
                logger.info(
                    f"{shared:,} of --eval-data's {len(self.eval_indices):,} examples have the same "
                    "prompt or text as one in --data, so the scores may be too good."
                )
        else:
            self.eval_indices = self._split(everything, held_out)
        require_mapped_columns([corpus.reader for corpus in (*corpora, *for_evaluation)])
        kept = [np.setdiff1d(span, self.eval_indices) for span in spans]
        self._mixture = [(each, corpus.weight) for each, corpus in zip(kept, corpora, strict=True)]
        self._epoch = 0, self._order(0)
        self.examples_per_epoch = len(self._epoch[1])
        lengths = self.store.example_lengths
        self.max_example_tokens = int(lengths.max())
        tokens = [round(lengths[each].sum() * weight) for each, weight in self._mixture]
        self.tokens_per_epoch = sum(tokens)
        self.token_fractions = [
            (get_dataset_name(corpus.data), count / sum(tokens))
            for corpus, count in zip(corpora, tokens, strict=True)
        ]

    @property
    def fingerprint(self) -> list[object]:
        """Of the tokens, and of how they are shared out."""
        mixture = [[len(each), weight] for each, weight in self._mixture]
        return [self.store.fingerprint, mixture, len(self.eval_indices)]

    def get_shuffled_indices(self, start: int, stop: int) -> list[int]:
        """A stretch of the endless order in which examples are trained on."""
        result = []
        for position in range(start, stop):
            epoch, within = divmod(position, self.examples_per_epoch)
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
        groups, room = (
            np.asarray(self.store.group_hashes),
            min(int(share * len(indices)), MOST_HELD_OUT),
        )
        keys, counts = np.unique(groups, return_counts=True)
        keys, counts = keys[counts <= room], counts[counts <= room]
        chosen = indices[np.isin(groups, keys[counts.cumsum() <= room])]
        return chosen[groups[chosen].argsort(kind="stable")]

    def _read(self, corpus: Corpus) -> np.ndarray:
        store, encoder, name = self.store, self._encoder, get_dataset_name(corpus.data)
        first, before = len(store), store.num_tokens
        encoder.warning_counts.clear()
        if self._task == "train":
            self._write_text(corpus.reader.iter_documents())
            store.add_windows(before, encoder.max_seq_len)
        elif self._task == "dpo":
            for place, sides in corpus.reader.iter_preference_pairs(encoder.is_key_rendered):
                with locate_errors(place):
                    store.add_examples(
                        sides[0].first_user_text, encoder.encode_preference_pair(sides)
                    )
        else:
            for place, source in corpus.reader.iter_examples(encoder.is_key_rendered):
                opening = (
                    source.first_user_text if isinstance(source, Conversation) else source.text
                )
                with locate_errors(place):
                    store.add_examples(opening, encoder.encode_sft(source))
        notes = "".join(
            f"; {count:,} {what}" for what, count in encoder.warning_counts.items() if count
        )
        if len(store) == first:
            raise MoekitError(f"{name} has nothing to train on{notes}. Check the data.")
        unit = {"train": "window", "sft": "example", "dpo": "pair"}[self._task]
        kept = f"{len(store) - first:,} {unit}{'s' * (len(store) - first > 1)}"
        logger.info(f"{name}: {kept}, {store.num_tokens - before:,} tokens{notes}")
        return np.arange(first, len(store))

    def _write_text(self, documents: Iterator[tuple[str, Document]]) -> None:
        def encoded(place: str, document: Document) -> np.ndarray:
            with locate_errors(place):
                return self._encoder.encode_document(document)

        with ThreadPoolExecutor(hardware.usable_cores()) as pool:
            while some := list(islice(documents, RECORDS_AT_ONCE)):
                for ids in pool.map(encoded, *zip(*some, strict=True)):
                    self.store.write_tokens(ids)
                    self._encoder.warning_counts["skipped as empty"] += not len(ids)
