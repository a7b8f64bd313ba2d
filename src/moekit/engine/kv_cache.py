"""Who owns each page of the cache, and which tokens it holds. Integers only."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

Parent = int | bytes
"""The page before, or for a first page, whatever besides the tokens shapes the keys and values."""

Tokens = tuple[int, ...]
Delimiters = Container[int] | None
"""The tokens that end a message, if a prefix is reused only in whole pages and whole messages.

Reuse shows in `cached_tokens` and in timing. Were it exact to the token, as it is with `None`, one
client could read another's prompt by extending a guess a token at a time.
"""


class PrefixMatch(NamedTuple):
    """The longest cached prefix: whole pages to share, then the start of one to copy."""

    pages: list[int]
    partial_page: int
    num_partial_tokens: int


class PrefixCache:
    """Pages whose contents are known form trees, in which a path from a root spells a prefix.

    A page with no user keeps its contents until its memory is needed. Sequences give up their
    last page first, so a page is always evicted before its parent.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = pages, page_size
        self._blank = list(reversed(range(pages)))  # a stack, so that touched memory is reused
        self._idle: dict[int, None] = {}  # least recently used first
        self._users: Counter[int] = Counter()
        self._pages: dict[tuple[Parent, Tokens], int] = {}
        self._contents: dict[int, tuple[Parent, Tokens]] = {}
        self._children: dict[Parent, list[Tokens]] = {}  # sorted

    @property
    def num_available_pages(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def num_evictable_pages(self) -> int:
        """Available pages that still hold a prefix."""
        return len(self._idle)

    def num_pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def match_prefix(
        self, root: bytes, tokens: Sequence[int], delimiters: Delimiters = None
    ) -> PrefixMatch:
        pages: list[int] = []
        while True:
            parent, start = pages[-1] if pages else root, len(pages) * self.page_size
            wanted = tuple(tokens[start : start + self.page_size])
            if len(wanted) < self.page_size or (parent, wanted) not in self._pages:
                return PrefixMatch(pages, *self._best_partial(parent, wanted, delimiters))
            pages.append(self._pages[parent, wanted])

    def in_use(self, page: int) -> bool:
        return self._users[page] > 0

    def acquire(self, page: int) -> int:
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def allocate(self) -> int:
        if not self._blank:
            self._forget(next(iter(self._idle)))
        return self.acquire(self._blank.pop())

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page] == 0:
            if page in self._contents:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def insert(
        self, page: int, parent: Parent, tokens: Sequence[int], delimiters: Delimiters = None
    ) -> int:
        """Record what a page holds. Returns the page to use from now on, which may be a twin."""
        held = tuple(tokens)
        if (parent, held) in self._pages:
            self.release(page)
            return self.acquire(self._pages[parent, held])
        for length in _cuts(held, delimiters) if parent in self._children else ():
            if (outgrown := self._pages.get((parent, held[:length]))) is not None:
                self._forget(outgrown)  # the new page serves everyone whom it did
        insort(self._children.setdefault(parent, []), held)
        self._pages[parent, held], self._contents[page] = page, (parent, held)
        return page

    def _best_partial(
        self, parent: Parent, wanted: Tokens, delimiters: Delimiters
    ) -> tuple[int, int]:
        """The child of `parent` that can give the most of `wanted`, and how many tokens that is."""
        children = self._children.get(parent, [])
        for length in reversed(_cuts(wanted, delimiters) if children else ()):
            start = wanted[:length]
            # Pages that begin with `start` sort together, and one that holds only that is first.
            index = bisect_left(children, start)
            held = children[index] if index < len(children) else ()
            may_go_on = delimiters is None or start[-1] in delimiters
            if held == start or (may_go_on and held[:length] == start):
                return self._pages[parent, held], length
        return 0, 0

    def _forget(self, page: int) -> None:
        parent, held = self._contents.pop(page)
        del self._pages[parent, held], self._idle[page]
        assert page not in self._children
        siblings = self._children[parent]
        del siblings[bisect_left(siblings, held)]
        if not siblings:
            del self._children[parent]
        self._blank.append(page)


def count_whole_message_tokens(tokens: Sequence[int], delimiters: Delimiters) -> int:
    """How many of these tokens lie in messages that have ended."""
    if delimiters is None:
        return len(tokens)
    return next((i + 1 for i in reversed(range(len(tokens))) if tokens[i] in delimiters), 0)


def _cuts(tokens: Tokens, delimiters: Delimiters) -> Sequence[int]:
    """The lengths at which a part of these tokens may be reused, in rising order.

    That is after a delimiter, and also before one: an answer's end token is never computed.
    """
    if delimiters is None:
        return range(1, len(tokens) + 1)
    ends = [index for index, token in enumerate(tokens) if token in delimiters]
    return sorted({length for end in ends for length in (end, end + 1) if length})
