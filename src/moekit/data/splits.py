"""Which split a name stands for, and which splits a command may read."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import PurePath
from typing import Literal, NamedTuple, TypeVar

Split = Literal["train", "validation", "test"]
HELD_OUT_SPLITS: tuple[Split, ...] = ("validation", "test")

SPLIT_WORDS: dict[Split, str] = {
    "test": "(my|news|dev)?test(dev)?|tst|tests|testing|heldout|holdout",
    "validation": "validation|validate|valid|val|(news)?dev|devel|development|evals?|evaluation",
    "train": "train|training",
}
"""The words for each split. Where a name has several, the first split here wins."""

FILLER = re.compile(r"[a-z]|set|data|dataset|split|corpus|part|shard")
SHARD = re.compile(r"\d+[-_]of[-_]\d+")
ONLY_A_SPLIT = re.compile(
    r"\b(heldout|holdout|(train|test|dev|val|validation|eval) ?(set|split))\b"
)
"""Phrases that make a name a split's, whatever else it says."""

OF_A_TITLE = frozenset({"the", "of", "an", "and", "in", "on", "to", "for", "with"})

Evidence = Literal["word", "label", "bare", "layout"]
"""What a name must show to be a split, from least to most.

- `word`: any of `WORDS`, as in `squad_dev_v2.jsonl`.
- `label`: a word that its neighbours show to be no part of a title.
- `bare`: nothing but the word, or else `layout`.
- `layout`: a counterpart of the other kind, in a folder that is mostly splits.
"""

Item = TypeVar("Item")


def extract_words(name: str) -> list[str]:
    """Cut a name into lower-case words, at anything but a letter and in camelCase."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def infer_split(name: str) -> Split | None:
    return _first(SplitName.from_string(name).splits)


def select_usable(splits: Mapping[Item, Split | None], for_training: bool) -> list[Item]:
    """Training never gets a held-out split, and scoring gets no training split if there is one.

    Beside both kinds, a file of neither may hold both, as `all.jsonl` does, so it is left out too.
    """
    training = [item for item, split in splits.items() if split == "train"]
    held_out = [item for item, split in splits.items() if split in HELD_OUT_SPLITS]
    if training and held_out:
        return training if for_training else held_out
    return [
        item for item, split in splits.items() if not (for_training and split in HELD_OUT_SPLITS)
    ]


class SplitName(NamedTuple):
    """The splits that a name mentions, in order, and its other words."""

    splits: tuple[Split, ...]
    others: frozenset[str]

    @classmethod
    def from_string(cls, text: str) -> "SplitName":
        spaced = " ".join(extract_words(SHARD.sub(" ", text)))
        words = re.sub(r"\b(held|hold) out\b", r"\1out", spaced).split()
        named = [(word, _split_named(word)) for word in words]
        others = [word for word, split in named if not split and not FILLER.fullmatch(word)]
        if ONLY_A_SPLIT.search(" ".join(words)):
            others = []
        return cls(tuple(split for _, split in named if split), frozenset(others))

    @property
    def is_split_only(self) -> bool:
        return bool(self.splits) and not self.others

    @property
    def is_title(self) -> bool:
        return not OF_A_TITLE.isdisjoint(self.others)


class FolderListing:
    """The names in one folder, which tell a split's name from a chance word."""

    def __init__(self, names: Mapping[str, SplitName]) -> None:
        self.names, self._all = names, set(names.values())
        self._split_share = sum(bool(name.splits) for name in names.values()) / len(names)
        self._alike = Counter(name.others for name in self._all)
        self._has_training = any("train" in name.splits and not name.is_title for name in self._all)

    def is_paired(self, name: SplitName) -> bool:
        """Whether another name differs only in its last split, and is of the other kind."""
        *shared, last = name.splits
        others: tuple[Split, ...] = HELD_OUT_SPLITS if last == "train" else ("train",)
        return any(SplitName((*shared, other), name.others) in self._all for other in others)

    def shows(self, name: SplitName, evidence: Evidence) -> bool:
        """Whether a name that mentions a split gives this much evidence of being one."""
        is_layout = self.is_paired(name) and self._split_share > 1 / 2
        match evidence:
            case "word":
                return True
            case "label":
                has_twin = self._alike[name.others] > 1  # as in stories.txt and stories_val.txt
                is_dataset = self._has_training or len(self._all) <= 2
                return name.is_split_only or has_twin or (is_dataset and not name.is_title)
            case "bare":
                return name.is_split_only or is_layout
            case "layout":
                return is_layout


class SplitResolver:
    """The splits that the paths in a folder stand for."""

    def __init__(self, files: Iterable[PurePath]) -> None:
        names: dict[tuple[str, ...], dict[str, SplitName]] = defaultdict(dict)
        for file in files:
            *folders, name = parts = file.parts
            names[parts[:-1]][name] = SplitName.from_string(_without_suffix(name))
            for depth, folder in enumerate(folders):
                if folder not in names[parts[:depth]]:
                    names[parts[:depth]][folder] = SplitName.from_string(folder)
        self._listings = {folder: FolderListing(own) for folder, own in names.items()}

    def resolve(self, path: PurePath, evidence: Evidence) -> Split | None:
        """Any held-out name on the path wins, unless a pair of splits lies within it."""
        found: list[Split] = []
        for depth, part in enumerate(parts := path.parts):
            listing = self._listings[parts[:depth]]
            name = listing.names[part]
            if not name.splits or not listing.shows(name, evidence):
                continue
            if not listing.is_paired(name):
                # A folder such as train_test_split holds the splits, and is none itself.
                is_mixed = "train" in name.splits and len(set(name.splits)) > 1
                found += () if is_mixed and parts[: depth + 1] in self._listings else name.splits
            elif name.splits[-1] == "train":  # so "dev" in web_dev/train.jsonl is the subject
                found = ["train"]
            else:
                return name.splits[-1]
        return _first(found)


@lru_cache(4096)
def _split_named(word: str) -> Split | None:
    for split, words in SPLIT_WORDS.items():
        if re.fullmatch(rf"(train)?({words})(set|data|split)?", word):
            return split
    return None


def _without_suffix(name: str) -> str:
    """The suffix stays if it is the split, as in `corpus.test`."""
    path = PurePath(name.removesuffix(".gz"))
    return path.name if _split_named(path.suffix[1:].lower()) else path.stem


def _first(splits: Iterable[Split]) -> Split | None:
    return min(splits, key=[*SPLIT_WORDS].index, default=None)
