"""Infers train, validation and test splits from names, and selects those a command may read."""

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
"""The words that name each split. If a name has several, the first split here wins."""

FILLER_WORD = re.compile(r"[a-z]|set|data|dataset|split|corpus|part|shard")
SHARD_NUMBER = re.compile(r"\d+[-_]of[-_]\d+")
SPLIT_PHRASE = re.compile(
    r"\b(heldout|holdout|(train|test|dev|val|validation|eval) ?(set|split))\b"
)
"""Matches phrases that mark a name as a split, whatever other words it has."""

TITLE_WORDS = frozenset({"the", "of", "an", "and", "in", "on", "to", "for", "with"})
"""Words that suggest a title, such as `the_acid_test.txt`, and not a split."""

Evidence = Literal["word", "label", "bare", "paired"]
"""The evidence that is needed to treat a name as a split, from weakest to strongest.

- `word`: the name has any of `SPLIT_WORDS`, as in `squad_dev_v2.jsonl`.
- `label`: the names beside it show that the word is not part of a title.
- `bare`: the name is nothing but the word, or else `paired` holds.
- `paired`: it has a training or held-out counterpart, in a folder that is mostly splits.
"""

Item = TypeVar("Item")


def extract_words(name: str) -> list[str]:
    """Split a name into lower-case words, at non-letters and at camelCase boundaries."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def infer_split(name: str) -> Split | None:
    """Return the split that a name mentions, if any. A held-out split wins over `train`."""
    return _pick_split(SplitName.from_string(name).splits)


def select_usable(splits: Mapping[Item, Split | None], for_training: bool) -> list[Item]:
    """Select the files or splits to read, given the split of each.

    Training never gets a held-out split, and evaluation gets no training split if a held-out one
    exists. Where both kinds exist, a file of neither kind is left out too, since it may hold both,
    as `all.jsonl` does.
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
        spaced = " ".join(extract_words(SHARD_NUMBER.sub(" ", text)))
        words = re.sub(r"\b(held|hold) out\b", r"\1out", spaced).split()
        named = [(word, _parse_split_word(word)) for word in words]
        others = [word for word, split in named if not split and not FILLER_WORD.fullmatch(word)]
        if SPLIT_PHRASE.search(" ".join(words)):
            others = []
        return cls(tuple(split for _, split in named if split), frozenset(others))

    @property
    def is_split_only(self) -> bool:
        return bool(self.splits) and not self.others

    @property
    def is_title(self) -> bool:
        return not TITLE_WORDS.isdisjoint(self.others)


class FolderListing:
    """The names in one folder, which help to tell a split's name from a chance word."""

    def __init__(self, names: Mapping[str, SplitName]) -> None:
        self.names = names
        self._distinct = set(names.values())
        self._split_fraction = sum(bool(name.splits) for name in names.values()) / len(names)
        self._count_by_other_words = Counter(name.others for name in self._distinct)
        self._has_training = any(
            "train" in name.splits and not name.is_title for name in self._distinct
        )

    def is_paired(self, name: SplitName) -> bool:
        """Return whether the folder has this name's training or held-out counterpart."""
        *shared, last = name.splits
        others: tuple[Split, ...] = HELD_OUT_SPLITS if last == "train" else ("train",)
        return any(SplitName((*shared, other), name.others) in self._distinct for other in others)

    def has_evidence(self, name: SplitName, evidence: Evidence) -> bool:
        """Return whether a name that mentions a split gives this much evidence of being one."""
        is_paired = self.is_paired(name) and self._split_fraction > 1 / 2
        match evidence:
            case "word":
                return True
            case "label":
                has_twin = (
                    self._count_by_other_words[name.others] > 1
                )  # as in stories.txt and stories_val.txt
                is_dataset = self._has_training or len(self._distinct) <= 2
                return name.is_split_only or has_twin or (is_dataset and not name.is_title)
            case "bare":
                return name.is_split_only or is_paired
            case "paired":
                return is_paired


class SplitResolver:
    """Assigns splits to the files under a folder, by the names along their paths."""

    def __init__(self, files: Iterable[PurePath]) -> None:
        names: dict[tuple[str, ...], dict[str, SplitName]] = defaultdict(dict)
        for file in files:
            *folders, name = parts = file.parts
            names[parts[:-1]][name] = SplitName.from_string(_without_suffix(name))
            for depth, folder in enumerate(folders):
                if folder not in names[parts[:depth]]:
                    names[parts[:depth]][folder] = SplitName.from_string(folder)
        self._listings = {folder: FolderListing(entries) for folder, entries in names.items()}

    def resolve(self, path: PurePath, evidence: Evidence) -> Split | None:
        """Return a path's split. A held-out name wins, unless a pair of splits lies below it."""
        found: list[Split] = []
        for depth, part in enumerate(parts := path.parts):
            listing = self._listings[parts[:depth]]
            name = listing.names[part]
            if not name.splits or not listing.has_evidence(name, evidence):
                continue
            if not listing.is_paired(name):
                # A folder such as train_test_split holds the splits, and is not one itself.
                is_mixed = "train" in name.splits and len(set(name.splits)) > 1
                is_folder = parts[: depth + 1] in self._listings
                if not (is_mixed and is_folder):
                    found += name.splits
            elif name.splits[-1] == "train":  # so "dev" in web_dev/train.jsonl is the subject
                found = ["train"]
            else:
                return name.splits[-1]
        return _pick_split(found)


@lru_cache(4096)
def _parse_split_word(word: str) -> Split | None:
    for split, words in SPLIT_WORDS.items():
        if re.fullmatch(rf"(train)?({words})(set|data|split)?", word):
            return split
    return None


def _without_suffix(name: str) -> str:
    """Remove a file's suffix, unless it names a split, as in `corpus.test`."""
    path = PurePath(name.removesuffix(".gz"))
    return path.name if _parse_split_word(path.suffix[1:].lower()) else path.stem


def _pick_split(splits: Iterable[Split]) -> Split | None:
    return min(splits, key=[*SPLIT_WORDS].index, default=None)
