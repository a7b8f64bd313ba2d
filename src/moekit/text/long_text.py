"""Tokenizing a long text in pieces, since the tokenizer takes over 100 bytes for each character."""

import re
from collections.abc import Callable

# Multiples of 3 and of 128 keep runs of digits, or of one character, in step with their tokens.
OVERLAP_CHARACTERS = 384
PIECE_CHARACTERS = 340 * OVERLAP_CHARACTERS
WORD_END = re.compile(r"(?<=[^\W\d_])[\W\d]|(?<=\d)\s")


def encode_in_pieces(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Return `encode(text)`, cutting the text where no token spans, at a word's end if it can.

    Each piece is encoded after some of the text before it, so it is not taken for a beginning.
    """
    ids: list[int] = []
    start = lead_tokens = cut = 0
    while (cut := cut + PIECE_CHARACTERS) < len(text):
        if word_end := WORD_END.search(text, cut, cut + PIECE_CHARACTERS):
            cut = word_end.start()
        lead_start = max(cut - OVERLAP_CHARACTERS, 0)
        lead = encode(text[lead_start:cut])
        if encode(text[lead_start : cut + OVERLAP_CHARACTERS])[: len(lead)] == lead:
            ids += encode(text[start:cut])[lead_tokens:]
            start, lead_tokens = lead_start, len(lead)
    ids += encode(text[start:])[lead_tokens:]
    return ids
