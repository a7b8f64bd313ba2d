"""Tokenizing a long text in pieces, since the tokenizer takes over 100 bytes for each character."""

import re
from collections.abc import Callable

PIECE_CHARACTERS = 2**17
OVERLAP_CHARACTERS = 256
WORD_END = re.compile(r"(?<=[^\W\d_])[\W\d]|(?<=\d)\s")


def encode_in_pieces(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Return `encode(text)`, cutting the text only at ends of words that no token reaches across.

    Each piece is encoded after some of the text before it, so it is not taken for a beginning.
    """
    ids: list[int] = []
    start = lead_tokens = cut = 0
    while word_end := WORD_END.search(text, cut + PIECE_CHARACTERS):
        cut = word_end.start()
        lead_start = max(cut - OVERLAP_CHARACTERS, 0)
        lead = encode(text[lead_start:cut])
        if encode(text[lead_start : cut + OVERLAP_CHARACTERS])[: len(lead)] == lead:
            ids += encode(text[start:cut])[lead_tokens:]
            start, lead_tokens = lead_start, len(lead)
    ids += encode(text[start:])[lead_tokens:]
    return ids
