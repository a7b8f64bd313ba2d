"""Who owns each page of the cache, and which tokens it holds. Integers only."""

from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

Parent = int | bytes
"""The page before, or for a first page, whatever besides the tokens shapes the keys and values."""

Delimiters = Container[int] | None
"""The tokens that end a message, if a prefix is reused only in whole pages and whole messages.

Reuse shows in `cached_tokens` and in timing. Were it exact to the token, as it is with `None`, one
client could read another's prompt by extending a guess a token at a time.
"""


class Match(NamedTuple):
    """The longest cached prefix: whole pages to share, then the start of one to copy."""

    pages: list[int]
    partial_page: int
    partial_tokens: int


class PagePool:
    """Pages whose contents are known form trees, in which a path from a root spells a prefix.

    A page with no user keeps its contents until its memory is needed. Sequences give up their
    last page first, so a page is always evicted before its parent.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self._blank = list(reversed(range(pages)))  # a stack, so that touched memory is reused
        self._idle: dict[int, None] = {}  # least recently used first
        self._users: Counter[int] = Counter()
        self._children: dict[Parent, dict[tuple[int, ...], int]] = {}
        self._contents: dict[int, tuple[Parent, tuple[int, ...]]] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def cached(self) -> int:
        """Available pages that still hold a prefix."""
        return len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def match(self, root: bytes, tokens: Sequence[int], delimiters: Delimiters = None) -> Match:
        pages: list[int] = []
        while True:
            start = len(pages) * self.page_size
            children = self._children.get(pages[-1] if pages else root, {})
            wanted = tuple(tokens[start : start + self.page_size])
            if len(wanted) < self.page_size or wanted not in children:
                length, page = max(
                    ((_reusable(held, wanted, delimiters), p) for held, p in children.items()),
                    default=(0, 0),
                )
                return Match(pages, page, length)
            pages.append(children[wanted])

    def in_use(self, page: int) -> bool:
        return self._users[page] > 0

    def share(self, page: int) -> int:
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def allocate(self) -> int:
        if not self._blank:
            self._forget(next(iter(self._idle)))
        return self.share(self._blank.pop())

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page] == 0:
            if page in self._contents:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def publish(
        self, page: int, parent: Parent, tokens: Sequence[int], delimiters: Delimiters = None
    ) -> int:
        """Record what a page holds. Returns the page to use from now on, which may be a twin."""
        siblings, held = self._children.get(parent, {}), tuple(tokens)
        if held in siblings:
            self.release(page)
            return self.share(siblings[held])
        for start, other in list(siblings.items()):
            if start == held[: len(start)] and _reusable(start, held, delimiters) == len(start):
                self._forget(other)  # the new page serves everyone whom it did
        self._children.setdefault(parent, {})[held], self._contents[page] = page, (parent, held)
        return page

    def _forget(self, page: int) -> None:
        parent, held = self._contents.pop(page)
        del self._children[parent][held], self._idle[page]
        assert page not in self._children
        if not self._children[parent]:
            del self._children[parent]
        self._blank.append(page)


def whole_messages(tokens: Sequence[int], delimiters: Delimiters) -> int:
    """How many of these tokens lie in messages that have ended."""
    if delimiters is None:
        return len(tokens)
    return next((i + 1 for i in reversed(range(len(tokens))) if tokens[i] in delimiters), 0)


def _reusable(held: tuple[int, ...], wanted: tuple[int, ...], delimiters: Delimiters) -> int:
    """How many tokens a page that holds `held` can give to a sequence that has `wanted` there."""
    if delimiters is None:
        differences = (i for i, (a, b) in enumerate(zip(held, wanted, strict=False)) if a != b)
        return next(differences, min(len(held), len(wanted)))
    # An answer's end token is sampled but never computed, so the page may stop just short of it.
    # Whole slices are compared, since a loop's time would show how far a guess is right.
    starts = (wanted[: i + 1] for i, token in enumerate(wanted) if token in delimiters)
    shared = (start for start in starts if held[: len(start)] == start or held == start[:-1])
    return min(max(map(len, shared), default=0), len(held))
