"""Who owns each page of the cache, and which tokens it holds. Integers only."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

Parent = int | bytes
"""The page before, or for a first page, whatever besides the tokens shapes the keys and values."""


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

    def match(self, root: bytes, tokens: Sequence[int]) -> Match:
        pages: list[int] = []
        while True:
            start = len(pages) * self.page_size
            children = self._children.get(pages[-1] if pages else root, {})
            wanted = tuple(tokens[start : start + self.page_size])
            if len(wanted) < self.page_size or wanted not in children:
                overlaps = ((_overlap(wanted, held), page) for held, page in children.items())
                length, page = max(overlaps, default=(0, 0))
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

    def publish(self, page: int, parent: Parent, tokens: Sequence[int]) -> int:
        """Record what a page holds. Returns the page to use from now on, which may be a twin."""
        siblings, held = self._children.get(parent, {}), tuple(tokens)
        if held in siblings:
            self.release(page)
            return self.share(siblings[held])
        for outgrown in [other for start, other in siblings.items() if start == held[: len(start)]]:
            self._forget(outgrown)
        self._children.setdefault(parent, {})[held], self._contents[page] = page, (parent, held)
        return page

    def _forget(self, page: int) -> None:
        parent, held = self._contents.pop(page)
        del self._children[parent][held], self._idle[page]
        assert page not in self._children
        if not self._children[parent]:
            del self._children[parent]
        self._blank.append(page)


def _overlap(a: Sequence[int], b: Sequence[int]) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )
