"""A corpus as token ids, a piece at a time."""

from collections.abc import Iterator
from itertools import chain, groupby, islice
from typing import NamedTuple

from moekit.data.reader import DatasetLike, DatasetReader, get_dataset_name, locate_errors
from moekit.errors import MoekitError
from moekit.text.tokenizer import Tokenizer


class TokenChunk(NamedTuple):
    document_index: int
    ids: list[int]


def iter_token_chunks(
    data: DatasetLike, tokenizer: Tokenizer, length: int, most_tokens: int | None = None
) -> Iterator[TokenChunk]:
    """Each document cut into runs of `length` tokens, of which the last may be shorter."""

    def tokens() -> Iterator[tuple[int, int]]:
        document = 0
        for place, (text, opens, _) in DatasetReader.from_data(data).iter_documents():
            if text.strip() or not opens:
                document += opens
                with locate_errors(place):
                    ids = (tokenizer.encode if opens else tokenizer.encode_continuation)(text)
                yield from ((document, token) for token in ids)

    stream = islice(tokens(), most_tokens)
    if (first := next(stream, None)) is None:
        raise MoekitError(f"{get_dataset_name(data)} has no text. Give a file with some.")
    for document, own in groupby(chain([first], stream), lambda pair: pair[0]):
        while ids := [token for _, token in islice(own, length)]:
            yield TokenChunk(document, ids)
