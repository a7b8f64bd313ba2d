"""Tokenizes a dataset lazily, and cuts each document into chunks of a fixed length."""

from collections.abc import Iterator
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import NamedTuple

from moekit.data.reader import DatasetLike, DatasetReader, get_dataset_name, locate_errors
from moekit.errors import MoekitError
from moekit.text.tokenizer import Tokenizer


class TokenChunk(NamedTuple):
    """Consecutive token ids from one document."""

    document_index: int  # counted from 1
    ids: list[int]


def iter_token_chunks(
    data: DatasetLike, tokenizer: Tokenizer, length: int, max_tokens: int | None = None
) -> Iterator[TokenChunk]:
    """Yield chunks of `length` tokens, up to `max_tokens`. A document's last may be shorter."""
    tokens = islice(_iter_tokens(data, tokenizer), max_tokens)
    if (first := next(tokens, None)) is None:
        raise MoekitError(f"{get_dataset_name(data)} has no text. Give a file with some.")
    for document_index, document in groupby(chain([first], tokens), itemgetter(0)):
        while ids := [token for _, token in islice(document, length)]:
            yield TokenChunk(document_index, ids)


def _iter_tokens(data: DatasetLike, tokenizer: Tokenizer) -> Iterator[tuple[int, int]]:
    """Yield a (document index, token id) pair for every token, skipping blank documents."""
    document_index = 0
    for location, document in DatasetReader.from_data(data).iter_documents():
        if document.is_first:
            if not document.text.strip():
                continue
            document_index += 1
        encode = tokenizer.encode if document.is_first else tokenizer.encode_continuation
        with locate_errors(location):
            ids = encode(document.text)
        yield from ((document_index, token) for token in ids)
