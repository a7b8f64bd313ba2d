"""The page allocator of the paged KV cache, which is also the prefix cache.

It handles only page numbers and token ids. The keys and values are in `moekit.ops.kv_cache`.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

Parent = int | bytes
"""The previous page of a sequence or, for its first page, the cache salt.

The salt holds whatever affects the keys and values besides the tokens, such as a routing override.
"""

Tokens = tuple[int, ...]

Delimiters = Container[int] | None
"""The tokens that end a message. If given, a prefix is reused only in whole pages and messages.

A cache hit shows in `cached_tokens` and in timing. If it were exact to the token, as it is with
`None`, one client could read another's prompt by extending a guess one token at a time.
"""


class PrefixMatch(NamedTuple):
    """The longest cached prefix. Its whole pages are shared, and its partial page is copied."""

    pages: list[int]
    partial_page: int
    num_partial_tokens: int


class PrefixCache:
    """A prefix cache over reference-counted pages, with least-recently-used eviction.

    Cached pages form a tree for each cache salt, in which a path from the root spells a prefix. An
    unreferenced page keeps its contents until its memory is needed. A sequence releases its last
    page first, so a page is always evicted before its parent.
    """

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self._free = list(reversed(range(num_pages)))  # As a stack, it reuses touched memory first.
        self._evictable: dict[int, None] = {}  # The least recently used page is first.
        self._ref_counts: Counter[int] = Counter()
        self._page_by_key: dict[tuple[Parent, Tokens], int] = {}
        self._key_by_page: dict[int, tuple[Parent, Tokens]] = {}
        self._children: dict[Parent, list[Tokens]] = {}  # Each list is sorted.

    @property
    def num_available_pages(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def num_evictable_pages(self) -> int:
        """The number of available pages that still hold a prefix."""
        return len(self._evictable)

    def num_pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def match_prefix(
        self, cache_salt: bytes, token_ids: Sequence[int], delimiters: Delimiters = None
    ) -> PrefixMatch:
        """Find the longest cached prefix of these tokens, without acquiring its pages."""
        pages: list[int] = []
        while True:
            parent = pages[-1] if pages else cache_salt
            start = len(pages) * self.page_size
            tokens = tuple(token_ids[start : start + self.page_size])
            if len(tokens) < self.page_size or (parent, tokens) not in self._page_by_key:
                return PrefixMatch(pages, *self._match_partial_page(parent, tokens, delimiters))
            pages.append(self._page_by_key[parent, tokens])

    def in_use(self, page: int) -> bool:
        return self._ref_counts[page] > 0

    def acquire(self, page: int) -> int:
        """Add a reference to a page, and return the page."""
        self._evictable.pop(page, None)
        self._ref_counts[page] += 1
        return page

    def allocate(self) -> int:
        """Acquire a free page, evicting a cached one if there is none."""
        if not self._free:
            self._evict(next(iter(self._evictable)))
        return self.acquire(self._free.pop())

    def release(self, page: int) -> None:
        """Drop a reference to a page."""
        self._ref_counts[page] -= 1
        if self._ref_counts[page] == 0:
            if page in self._key_by_page:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def insert(
        self, page: int, parent: Parent, token_ids: Sequence[int], delimiters: Delimiters = None
    ) -> int:
        """Cache a page that holds these tokens, and return the page that the caller must use.

        If an identical page is cached already, the caller's reference moves to that one.
        """
        tokens = tuple(token_ids)
        if (parent, tokens) in self._page_by_key:
            self.release(page)
            return self.acquire(self._page_by_key[parent, tokens])
        if parent in self._children:
            for length in _reusable_lengths(tokens, delimiters):
                if (shorter := self._page_by_key.get((parent, tokens[:length]))) is not None:
                    self._evict(shorter)  # The new page matches everything that this one did.
        insort(self._children.setdefault(parent, []), tokens)
        self._page_by_key[parent, tokens] = page
        self._key_by_page[page] = parent, tokens
        return page

    def _match_partial_page(
        self, parent: Parent, tokens: Tokens, delimiters: Delimiters
    ) -> tuple[int, int]:
        """Return the child of `parent` with the longest prefix of `tokens`, and that length."""
        if not (children := self._children.get(parent)):
            return 0, 0
        for length in reversed(_reusable_lengths(tokens, delimiters)):
            prefix = tokens[:length]
            # Pages that begin with the prefix sort together, and one that equals it is first.
            index = bisect_left(children, prefix)
            child = children[index] if index < len(children) else ()
            may_be_longer = delimiters is None or prefix[-1] in delimiters
            if child == prefix or (may_be_longer and child[:length] == prefix):
                return self._page_by_key[parent, child], length
        return 0, 0

    def _evict(self, page: int) -> None:
        parent, tokens = self._key_by_page.pop(page)
        del self._page_by_key[parent, tokens]
        del self._evictable[page]
        assert page not in self._children
        siblings = self._children[parent]
        del siblings[bisect_left(siblings, tokens)]
        if not siblings:
            del self._children[parent]
        self._free.append(page)


def count_whole_message_tokens(token_ids: Sequence[int], delimiters: Delimiters) -> int:
    """Return how many of these tokens lie in messages that have ended."""
    if delimiters is None:
        return len(token_ids)
    for index in reversed(range(len(token_ids))):
        if token_ids[index] in delimiters:
            return index + 1
    return 0


def _reusable_lengths(tokens: Tokens, delimiters: Delimiters) -> Sequence[int]:
    """Return the lengths at which a prefix of these tokens may be reused, in ascending order.

    It may end after a delimiter or before one, since a completion's EOS token is never computed.
    """
    if delimiters is None:
        return range(1, len(tokens) + 1)
    ends = [index for index, token in enumerate(tokens) if token in delimiters]
    return sorted({length for end in ends for length in (end, end + 1) if length})
