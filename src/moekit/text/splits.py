"""Which split a name stands for, and which splits a command may read."""

import re
from collections.abc import Mapping
from typing import Literal, TypeVar

Split = Literal["train", "validation", "test"]
HELD_OUT = ("validation", "test")

WORDS: dict[Split, str] = {
    "test": "test|tests|testing|devtest|heldout|holdout",
    "validation": "validation|valid|val|dev|devel|development|eval|evals|evaluation",
    "train": "train|training",
}

Item = TypeVar("Item")


def words_of(name: str) -> list[str]:
    """Cut a name into lower-case words, at anything but a letter and in camelCase."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def splits_in(name: str) -> list[Split]:
    """Return the splits that a name mentions, with the held-out ones first."""
    text = " ".join(words_of(name)).replace("held out", "heldout").replace("hold out", "holdout")
    return [
        split
        for split, words in WORDS.items()
        if re.search(rf"\b(train)?({words})(set|data|split)?\b", text)
    ]


def split_of(name: str) -> Split | None:
    return next(iter(splits_in(name)), None)


def select(splits: Mapping[Item, Split | None], for_training: bool) -> list[Item]:
    """Training never gets a held-out split, and scoring gets no training split if there is one.

    Beside both kinds, a file of neither may hold both, as `all.jsonl` does, so it is left out
    too. Where such files are the majority, the names are chance, as in a folder of books.
    """
    training = [item for item, split in splits.items() if split == "train"]
    held_out = [item for item, split in splits.items() if split in HELD_OUT]
    if training and held_out and 2 * (len(training) + len(held_out)) >= len(splits):
        return training if for_training else held_out
    return [item for item, split in splits.items() if not (for_training and split in HELD_OUT)]
