"""The training dataset: tokenized and checked before the run, split, mixed and shuffled."""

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

MAX_EVAL_EXAMPLES = 200
MAX_CORPUS_WEIGHT = 1000
TOKENIZE_BATCH_SIZE = 128
EXAMPLE_NOUNS = {"train": "window", "sft": "example", "dpo": "pair"}


class Corpus:
    """One source of data. `weight` is the number of passes that an epoch makes over it."""

    def __init__(
        self,
        data: DatasetLike,
        weight: float = 1.0,
        columns: ColumnOptions | None = None,
        for_training: bool = True,
    ) -> None:
        self.data = data
        self.weight = weight
        self.reader = DatasetReader(data, columns, for_training)

    def iter_texts(self) -> Iterator[str]:
        return (document.text for _, document in self.reader.iter_documents())


def parse_corpora(given: Any, columns: ColumnOptions, for_training: bool) -> list[Corpus]:
    """Parse one source or a list of them. Each is `data`, `"name=weight"` or `(data, weight)`."""

    def parse(item: Any) -> Corpus:
        if isinstance(item, str) and "=" in item and not os.path.exists(item):  # noqa: PTH110
            item = tuple(item.rsplit("=", 1))
        # A tuple or a list of mappings is one source's records.
        if not isinstance(item, tuple) or all(isinstance(each, Mapping) for each in item):
            return Corpus(item, 1.0, columns, for_training)
        with suppress(ValueError, TypeError):
            data, weight = item
            if 0 < float(weight) <= MAX_CORPUS_WEIGHT:
                return Corpus(data, float(weight), columns, for_training)
        raise MoekitError(
            f"The weight of {get_dataset_name(item[0])} is {item[-1]}. "
            f"Give a positive number up to {MAX_CORPUS_WEIGHT:,}."
        )

    if isinstance(given, list) and given and not isinstance(given[0], Mapping):
        return [parse(item) for item in given]
    return [parse(given)]


class TrainingDataset:
    """The tokenized examples of all corpora, with a held-out split and a shuffled order.

    The order depends only on the seed and the epoch, so resuming needs no data loader state.
    """

    def __init__(
        self,
        task: str,
        encoder: ExampleEncoder,
        corpora: Sequence[Corpus],
        eval_corpora: Sequence[Corpus],
        eval_fraction: float,
        seed: int,
    ) -> None:
        self.store = TokenStore()
        self._task = task
        self._encoder = encoder
        self._seed = seed

        indices_by_corpus = [self._add_corpus(corpus) for corpus in corpora]
        all_indices = np.arange(len(self.store))
        if eval_corpora:
            self.eval_indices = np.concatenate([self._add_corpus(each) for each in eval_corpora])
            self._warn_of_leakage(all_indices)
        else:
            self.eval_indices = self._select_eval_indices(all_indices, eval_fraction)
        require_mapped_columns([corpus.reader for corpus in (*corpora, *eval_corpora)])

        self._mixture = [
            (np.setdiff1d(indices, self.eval_indices), corpus.weight)
            for indices, corpus in zip(indices_by_corpus, corpora, strict=True)
        ]
        self._epoch = 0
        self._epoch_order = self._shuffle(self._epoch)
        self.examples_per_epoch = len(self._epoch_order)

        lengths = self.store.example_lengths
        self.max_example_tokens = int(lengths.max())
        token_counts = [round(lengths[indices].sum() * weight) for indices, weight in self._mixture]
        self.tokens_per_epoch = sum(token_counts)
        self.token_fractions = [
            (get_dataset_name(corpus.data), count / self.tokens_per_epoch)
            for corpus, count in zip(corpora, token_counts, strict=True)
        ]

    def __getitem__(self, index: int) -> Example:
        return self.store[index]

    @property
    def fingerprint(self) -> list[object]:
        """The data's identity in `run.json`, which covers the tokens, the mixture and the split."""
        mixture = [[len(indices), weight] for indices, weight in self._mixture]
        return [self.store.fingerprint, mixture, len(self.eval_indices)]

    def get_shuffled_indices(self, start: int, stop: int) -> list[int]:
        """Return a slice of the training order, in which one epoch follows another without end."""
        indices = []
        for position in range(start, stop):
            epoch, offset = divmod(position, self.examples_per_epoch)
            if epoch != self._epoch:
                self._epoch_order = self._shuffle(epoch)
                self._epoch = epoch
            indices.append(int(self._epoch_order[offset]))
        return indices

    def _shuffle(self, epoch: int) -> np.ndarray:
        """Return an epoch's examples in order, with each corpus repeated or cut to its weight."""
        rng = np.random.default_rng([self._seed, epoch])
        resampled = [
            np.resize(rng.permutation(indices), math.ceil(len(indices) * weight))
            for indices, weight in self._mixture
        ]
        return rng.permutation(np.concatenate(resampled))

    def _select_eval_indices(self, indices: np.ndarray, fraction: float) -> np.ndarray:
        """Hold out whole groups, in the order of their hashes, for as long as they fit."""
        hashes = np.asarray(self.store.group_hashes)
        limit = min(int(fraction * len(indices)), MAX_EVAL_EXAMPLES)
        groups, sizes = np.unique(hashes, return_counts=True)
        is_small_enough = sizes <= limit
        groups = groups[is_small_enough]
        sizes = sizes[is_small_enough]
        selected = indices[np.isin(hashes, groups[sizes.cumsum() <= limit])]
        return selected[hashes[selected].argsort(kind="stable")]

    def _warn_of_leakage(self, train_indices: np.ndarray) -> None:
        hashes = np.array(self.store.group_hashes)
        if num_leaked := np.isin(hashes[self.eval_indices], hashes[train_indices]).sum():
            logger.warning(
                f"{num_leaked:,} of --eval-data's {len(self.eval_indices):,} examples have the "
                "same prompt or text as one in --data, so the scores may be too good."
            )

    def _add_corpus(self, corpus: Corpus) -> np.ndarray:
        """Tokenize a corpus into the store, log a summary, and return its examples' indices."""
        first_index = len(self.store)
        first_token = self.store.num_tokens
        warning_counts = self._encoder.warning_counts
        warning_counts.clear()
        if self._task == "train":
            self._write_documents(corpus.reader.iter_documents())
            self.store.add_windows(first_token, self._encoder.max_seq_len)
        elif self._task == "dpo":
            self._add_preference_pairs(corpus.reader)
        else:
            self._add_sft_examples(corpus.reader)

        name = get_dataset_name(corpus.data)
        warnings = "".join(f"; {count:,} {text}" for text, count in warning_counts.items() if count)
        num_examples = len(self.store) - first_index
        if not num_examples:
            raise MoekitError(f"{name} has nothing to train on{warnings}. Check the data.")
        noun = EXAMPLE_NOUNS[self._task] + ("s" if num_examples > 1 else "")
        num_tokens = self.store.num_tokens - first_token
        logger.log(
            logging.WARNING if warnings else logging.INFO,
            f"{name}: {num_examples:,} {noun}, {num_tokens:,} tokens{warnings}",
        )
        return np.arange(first_index, len(self.store))

    def _add_sft_examples(self, reader: DatasetReader) -> None:
        for location, record in reader.iter_examples(self._encoder.is_key_rendered):
            group_key = record.first_user_text if isinstance(record, Conversation) else record.text
            with locate_errors(location):
                self.store.add_examples(group_key, self._encoder.encode_sft(record))

    def _add_preference_pairs(self, reader: DatasetReader) -> None:
        for location, pair in reader.iter_preference_pairs(self._encoder.is_key_rendered):
            chosen, _ = pair
            with locate_errors(location):
                examples = self._encoder.encode_preference_pair(pair)
                self.store.add_examples(chosen.first_user_text, examples)

    def _write_documents(self, documents: Iterator[tuple[str, Document]]) -> None:
        """Tokenize documents on all cores, and append them to the store in their own order."""

        def encode(located_document: tuple[str, Document]) -> np.ndarray:
            location, document = located_document
            with locate_errors(location):
                return self._encoder.encode_document(document)

        with ThreadPoolExecutor(hardware.usable_cores()) as pool:
            while batch := list(islice(documents, TOKENIZE_BATCH_SIZE)):
                for ids in pool.map(encode, batch):
                    self.store.write_tokens(ids)
                    if len(ids) == 0:
                        self._encoder.warning_counts["skipped as empty"] += 1
