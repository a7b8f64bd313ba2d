"""A corpus as token ids, a piece at a time."""

from collections.abc import Iterator
from itertools import chain, groupby, islice
from typing import NamedTuple

from moekit.errors import MoekitError
from moekit.text.records import Data, DatasetReader, name_of, naming
from moekit.text.tokenizer import Tokenizer


class Passage(NamedTuple):
    document: int
    ids: list[int]


def passages(
    data: Data, tokenizer: Tokenizer, length: int, most_tokens: int | None = None
) -> Iterator[Passage]:
    """Each document cut into runs of `length` tokens, of which the last may be shorter."""

    def tokens() -> Iterator[tuple[int, int]]:
        document = 0
        for place, (text, opens, _) in DatasetReader.of(data).documents():
            if text.strip() or not opens:
                document += opens
                with naming(place):
                    ids = (tokenizer.encode if opens else tokenizer.encode_within)(text)
                yield from ((document, token) for token in ids)

    stream = islice(tokens(), most_tokens)
    if (first := next(stream, None)) is None:
        raise MoekitError(f"{name_of(data)} has no text. Give a file with some.")
    for document, own in groupby(chain([first], stream), lambda pair: pair[0]):
        while ids := [token for _, token in islice(own, length)]:
            yield Passage(document, ids)
