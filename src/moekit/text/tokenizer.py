"""A checkpoint's tokenizer, which keeps users' text apart from special tokens."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from moekit.errors import MoekitError
from moekit.text.template import ChatTemplate
from moekit.text.tokenizer_files import find_tokenizer_files, read_tokenizer
from moekit.utils.files import read_json

GUARD = "\ufdd0\ufdef\ufdd7\ufde3"
"""Noncharacters that break up a special token's spelling. They go again before the BPE."""

MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")
"""A token such as `<|im_start|>` is special, even where a checkpoint does not say so."""

KNOWN_EOS_TOKENS = (
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<\uff5cend▁of▁sentence\uff5c>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
)
"""A token with one of these spellings is special and ends an answer, as in llama.cpp."""

HARMONY_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
"""With either pair, `<|end|>` closes only one message of an answer, such as its reasoning."""

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_MOVED = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_MOVED)}
"""Byte-level BPE's alphabet."""


class Tokenizer:
    """`settings` is the content of `tokenizer_config.json`."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
        self._backend, self.config = backend, settings
        self._added = backend.get_added_tokens_decoder()
        self.special_ids: set[int] = {
            token_id
            for token_id, token in self._added.items()
            if token.special or MARKER.fullmatch(token.content) or token.content in KNOWN_EOS_TOKENS
        }
        specials = [self._added[token_id] for token_id in sorted(self.special_ids)]
        # Special tokens must be matched before normalisation, while the guards are in place.
        backend.add_special_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in specials
            ]
        )
        steps = [normalizers.Replace(GUARD, ""), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)

        starts = (f"{re.escape(t.content[0])}(?={re.escape(t.content[1:])})" for t in specials)
        self.vocab_size: int = backend.get_vocab_size()
        self._special = re.compile("|".join(starts) or "(?!)")
        self._byte_level = "ByteLevel" in repr(backend.decoder)
        letter = self.encode_with_special_tokens("a")
        self.add_prefix_space = b"".join(map(self.token_bytes, letter)).startswith(b" ")
        self._merges_space = (
            self.add_prefix_space and self.encode_with_special_tokens(" a") == letter
        )
        self.bos_id = self.token_to_id(self.get_special_token("bos_token"))
        self.eos_id = self.token_to_id(self.get_special_token("eos_token"))
        written = backend.encode("a").ids[:1] == [self.bos_id]
        self.add_bos_token = self.bos_id is not None and (
            written or bool(settings.get("add_bos_token"))
        )

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer | None":
        return cls.from_files(find_tokenizer_files(folder))

    @classmethod
    def from_files(cls, files: Mapping[str, Path]) -> "Tokenizer | None":
        found = read_tokenizer(files)
        return cls(*found) if found else None

    @cached_property
    def tokenizer_json(self) -> str:
        """As a `tokenizer.json`, without the guards."""
        fields = json.loads(self._backend.to_str())
        del fields["normalizer"]["normalizers"][0]
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))

    def get_special_token(self, name: str) -> str:
        """The spelling of a token such as `bos_token`."""
        token = self.config.get(name) or ""
        return str(token["content"] if isinstance(token, dict) else token)

    def token_to_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def escape_special_tokens(self, text: str) -> str:
        """Text in which `encode_markup` will find no special token."""
        return self._special.sub(lambda first: first.group() + GUARD, text)

    def encode(self, text: str) -> list[int]:
        """Text as text: a special token's spelling is ordinary characters. Nothing is added."""
        # SentencePiece puts its space even before one that is there. Some conversions do not.
        lost = " " if self._merges_space and text.startswith(" ") else ""
        return self.encode_with_special_tokens(lost + self.escape_special_tokens(text))

    def encode_continuation(self, text: str) -> list[int]:
        """Text that follows other text, so that no space is put before it."""
        lead = "\n" * self.add_prefix_space
        return self.encode(lead + text)[len(self.encode(lead)) :]

    def encode_with_special_tokens(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MoekitError("The text is not valid Unicode. Save or send it as UTF-8.") from error
        return encode_in_chunks(self._encode_at_once, text)

    def _encode_at_once(self, text: str) -> list[int]:
        # Unlike `encode`, this lets go of the GIL, so a long prompt does not stall the engine.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        """A raw prompt: special tokens are read as such, and a model that wants a BOS gets one."""
        ids = self.encode_with_special_tokens(text)
        if self.bos_id is not None and self.add_bos_token and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def token_bytes(self, token_id: int) -> bytes:
        """What a token stands for, which may be part of a character."""
        if token_id in self._added:
            return str(self._added[token_id].content).encode()
        piece: str = self._backend.id_to_token(token_id) or ""
        if self._byte_level:
            return bytes(BYTE_OF[character] for character in piece)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def decode(self, token_ids: list[int]) -> str:
        """The inverse of `encode`."""
        text = b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.add_prefix_space else text


def load_eos_ids(folder: Path, tokenizer: Tokenizer | None) -> set[int]:
    """The tokens that end an answer: EOS, and the end-of-turn tokens that configs may leave out."""
    ids = load_declared_eos_ids(folder, tokenizer)
    if tokenizer is None:
        return ids
    ids |= find_known_eos_ids(tokenizer)
    ids |= tokenizer.special_ids.intersection([tokenizer.token_to_id("</s>")])  # it is text in Qwen
    given = tokenizer.config.get("chat_template") or []
    templates = [given] if isinstance(given, str) else [each["template"] for each in given]
    return ids.union(*(_end_of_turn(template, tokenizer) for template in templates))


def find_known_eos_tokens(vocabulary: Iterable[str]) -> set[str]:
    """The tokens of a vocabulary at which llama.cpp stops for their spelling alone."""
    found = set(KNOWN_EOS_TOKENS).intersection(vocabulary)
    return found - {"<|end|>"} if any(pair <= found for pair in HARMONY_ENDS) else found


def find_known_eos_ids(tokenizer: Tokenizer) -> set[int]:
    ids = {
        token: i for token in KNOWN_EOS_TOKENS if (i := tokenizer.token_to_id(token)) is not None
    }
    return {ids[token] for token in find_known_eos_tokens(ids)}


def load_declared_eos_ids(folder: Path, tokenizer: Tokenizer | None) -> set[int]:
    """Every id that any of the checkpoint's files gives. transformers stops only at these."""
    ids = [tokenizer.eos_id] if tokenizer else []
    for file in ("generation_config.json", "config.json"):
        given = read_json(folder / file).get("eos_token_id")
        ids += given if isinstance(given, list) else [given]
    return {token for token in ids if isinstance(token, int)}


def _end_of_turn(template: str, tokenizer: Tokenizer) -> set[int]:
    """The special token that a chat template writes straight after an answer, if there is one."""
    answer = "The answer."
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": answer}]
    named = {
        name: tokenizer.get_special_token(name)
        for name in tokenizer.config
        if name.endswith("_token")
    }
    try:
        text = ChatTemplate(template, named, datetime.now()).render(messages=messages)
    except MoekitError:  # a chat will report it, and raw prompts need no template
        return set()
    _, found, after = text.rpartition(answer)
    ids = tokenizer.encode_with_special_tokens(after) if found else []
    visible = [token for token in ids if tokenizer.token_bytes(token).strip()]
    return tokenizer.special_ids.intersection(visible[:1])


# Tokenizing a long text in pieces, since the tokenizer takes over 100 bytes for each character.

# Multiples of 3 and of 128 keep runs of digits, or of one character, in step with their tokens.
OVERLAP_CHARACTERS = 384
ENCODE_CHUNK_CHARS = 340 * OVERLAP_CHARACTERS
WORD_END = re.compile(r"(?<=[^\W\d_])[\W\d]|(?<=\d)\s")


def encode_in_chunks(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Return `encode(text)`, cutting the text where no token spans, at a word's end if it can.

    Each piece is encoded after some of the text before it, so it is not taken for a beginning.
    """
    ids: list[int] = []
    start = lead_tokens = cut = 0
    while (cut := cut + ENCODE_CHUNK_CHARS) < len(text):
        if word_end := WORD_END.search(text, cut, cut + ENCODE_CHUNK_CHARS):
            cut = word_end.start()
        lead_start = max(cut - OVERLAP_CHARACTERS, 0)
        lead = encode(text[lead_start:cut])
        if encode(text[lead_start : cut + OVERLAP_CHARACTERS])[: len(lead)] == lead:
            ids += encode(text[start:cut])[lead_tokens:]
            start, lead_tokens = lead_start, len(lead)
    ids += encode(text[start:])[lead_tokens:]
    return ids
