"""The tokenizer, which never turns users' text into special tokens, and a model's EOS tokens."""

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

ESCAPE = "\ufdd0\ufdef\ufdd7\ufde3"
"""These noncharacters break up a special token's spelling. The normaliser removes them."""

SPECIAL_TOKEN_PATTERN = re.compile(r"<[|\uff5c].+[|\uff5c]>")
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
"""A token with one of these spellings is special and ends a completion, as in llama.cpp."""

HARMONY_EOS_PAIRS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})
"""With either pair, `<|end|>` closes only one message of a completion, such as its reasoning."""

_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
_REMAPPED_BYTES = [byte for byte in range(256) if byte not in _PRINTABLE_BYTES]
CHARACTER_TO_BYTE = {chr(byte): byte for byte in _PRINTABLE_BYTES}
"""The alphabet of byte-level BPE."""
CHARACTER_TO_BYTE |= {chr(256 + index): byte for index, byte in enumerate(_REMAPPED_BYTES)}

# Multiples of 3 and of 128 keep runs of digits, or of one character, aligned with their tokens.
OVERLAP_CHARS = 384
ENCODE_CHUNK_CHARS = 340 * OVERLAP_CHARS
WORD_END = re.compile(r"(?<=[^\W\d_])[\W\d]|(?<=\d)\s")


class Tokenizer:
    """A wrapper around a `tokenizers.Tokenizer` that can escape special tokens.

    `config` is the content of `tokenizer_config.json`.
    """

    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        self._backend = backend
        self.config = config
        self._added_tokens = backend.get_added_tokens_decoder()
        self.special_ids: set[int] = {
            token_id for token_id, token in self._added_tokens.items() if _is_special(token)
        }
        specials = [self._added_tokens[token_id] for token_id in sorted(self.special_ids)]
        # Special tokens must be matched before normalisation, while the escapes are in place.
        backend.add_special_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in specials
            ]
        )
        steps = [normalizers.Replace(ESCAPE, ""), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
        starts = (f"{re.escape(t.content[0])}(?={re.escape(t.content[1:])})" for t in specials)
        self._special_token_start = re.compile("|".join(starts) or "(?!)")

        self.vocab_size: int = backend.get_vocab_size()
        self._is_byte_level = "ByteLevel" in repr(backend.decoder)
        # Encoding one letter shows what the tokenizer puts before a text.
        letter_ids = self.encode_with_special_tokens("a")
        self.add_prefix_space = b"".join(map(self.token_bytes, letter_ids)).startswith(b" ")
        self._merges_prefix_space = (
            self.add_prefix_space and self.encode_with_special_tokens(" a") == letter_ids
        )
        self.bos_id = self.token_to_id(self.get_special_token("bos_token"))
        self.eos_id = self.token_to_id(self.get_special_token("eos_token"))
        backend_adds_bos = backend.encode("a").ids[:1] == [self.bos_id]
        self.add_bos_token = self.bos_id is not None and (
            backend_adds_bos or bool(config.get("add_bos_token"))
        )

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer | None":
        """Load a folder's tokenizer, or return None if it has none."""
        return cls.from_files(find_tokenizer_files(folder))

    @classmethod
    def from_files(cls, files: Mapping[str, Path]) -> "Tokenizer | None":
        found = read_tokenizer(files)
        return cls(*found) if found else None

    @cached_property
    def tokenizer_json(self) -> str:
        """The content of a `tokenizer.json`, without the normaliser that removes escapes."""
        fields = json.loads(self._backend.to_str())
        del fields["normalizer"]["normalizers"][0]
        return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))

    def get_special_token(self, name: str) -> str:
        """Return the text of a named token such as `bos_token`, which is empty if it is not set."""
        token = self.config.get(name) or ""
        return str(token["content"] if isinstance(token, dict) else token)

    def token_to_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def escape_special_tokens(self, text: str) -> str:
        """Return text in which `encode_with_special_tokens` will find no special token."""
        return self._special_token_start.sub(lambda first: first.group() + ESCAPE, text)

    def encode(self, text: str) -> list[int]:
        """Encode plain text. A special token's spelling stays text, and no BOS or EOS is added."""
        # SentencePiece adds its prefix space even before a space. Some conversions do not.
        space = " " if self._merges_prefix_space and text.startswith(" ") else ""
        return self.encode_with_special_tokens(space + self.escape_special_tokens(text))

    def encode_continuation(self, text: str) -> list[int]:
        """Encode plain text that follows other text, and so gets no prefix space."""
        prefix = "\n" if self.add_prefix_space else ""
        return self.encode(prefix + text)[len(self.encode(prefix)) :]

    def encode_with_special_tokens(self, text: str) -> list[int]:
        """Encode text in which a special token's spelling becomes that token."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MoekitError("The text is not valid Unicode. Save or send it as UTF-8.") from error
        return encode_in_chunks(self._encode_chunk, text)

    def _encode_chunk(self, text: str) -> list[int]:
        # Unlike `encode`, this releases the GIL, so a long prompt does not stall the engine.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a raw prompt with its special tokens, and add a BOS if the model expects one."""
        ids = self.encode_with_special_tokens(text)
        if self.bos_id is not None and self.add_bos_token and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's bytes, which may be only part of a UTF-8 character."""
        if token_id in self._added_tokens:
            return str(self._added_tokens[token_id].content).encode()
        piece: str = self._backend.id_to_token(token_id) or ""
        if self._is_byte_level:
            return bytes(CHARACTER_TO_BYTE[character] for character in piece)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def decode(self, token_ids: list[int]) -> str:
        """Invert `encode`. Special tokens are kept, and invalid UTF-8 is replaced."""
        text = b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.add_prefix_space else text


def _is_special(token: AddedToken) -> bool:
    text = token.content
    return bool(token.special or SPECIAL_TOKEN_PATTERN.fullmatch(text) or text in KNOWN_EOS_TOKENS)


def load_eos_ids(folder: Path, tokenizer: Tokenizer | None) -> set[int]:
    """Return the ids that end a completion: EOS, and end-of-turn tokens that configs may omit."""
    ids = load_declared_eos_ids(folder, tokenizer)
    if tokenizer is None:
        return ids
    ids |= find_known_eos_ids(tokenizer)
    # `</s>` counts only where it is special. In Qwen's vocabulary it is ordinary text.
    ids |= tokenizer.special_ids.intersection([tokenizer.token_to_id("</s>")])
    configured = tokenizer.config.get("chat_template") or []
    templates = [configured] if isinstance(configured, str) else [t["template"] for t in configured]
    return ids.union(*(_find_end_of_turn_ids(template, tokenizer) for template in templates))


def find_known_eos_tokens(vocabulary: Iterable[str]) -> set[str]:
    """Return the tokens of a vocabulary that llama.cpp treats as EOS by their spelling alone."""
    found = set(KNOWN_EOS_TOKENS).intersection(vocabulary)
    return found - {"<|end|>"} if any(pair <= found for pair in HARMONY_EOS_PAIRS) else found


def find_known_eos_ids(tokenizer: Tokenizer) -> set[int]:
    """Return the ids of the tokenizer's `find_known_eos_tokens`."""
    ids = {text: i for text in KNOWN_EOS_TOKENS if (i := tokenizer.token_to_id(text)) is not None}
    return {ids[text] for text in find_known_eos_tokens(ids)}


def load_declared_eos_ids(folder: Path, tokenizer: Tokenizer | None) -> set[int]:
    """Return every EOS id that the checkpoint's files state. transformers stops only at these."""
    ids = [tokenizer.eos_id] if tokenizer else []
    for file in ("generation_config.json", "config.json"):
        declared = read_json(folder / file).get("eos_token_id")
        ids += declared if isinstance(declared, list) else [declared]
    return {token for token in ids if isinstance(token, int)}


def _find_end_of_turn_ids(template: str, tokenizer: Tokenizer) -> set[int]:
    """Return the special token, if any, that a chat template writes after the assistant's text."""
    reply = "The answer."
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": reply}]
    names = [name for name in tokenizer.config if name.endswith("_token")]
    special_tokens = {name: tokenizer.get_special_token(name) for name in names}
    try:
        text = ChatTemplate(template, special_tokens, datetime.now()).render(messages=messages)
    except MoekitError:  # A chat will report the error, and raw prompts need no template.
        return set()
    _, found, after = text.rpartition(reply)
    ids = tokenizer.encode_with_special_tokens(after) if found else []
    visible = [token for token in ids if tokenizer.token_bytes(token).strip()]
    return tokenizer.special_ids.intersection(visible[:1])


def encode_in_chunks(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Return `encode(text)` a chunk at a time, as tokenizing takes over 100 bytes a character.

    The text is cut only where no token spans the cut, and at the end of a word if possible. Each
    chunk is encoded after some of the text before it, so it is not treated as the start of a text.
    """
    ids: list[int] = []
    start = num_overlap_tokens = cut = 0
    while (cut := cut + ENCODE_CHUNK_CHARS) < len(text):
        if word_end := WORD_END.search(text, cut, cut + ENCODE_CHUNK_CHARS):
            cut = word_end.start()
        overlap_start = max(cut - OVERLAP_CHARS, 0)
        overlap = encode(text[overlap_start:cut])
        if encode(text[overlap_start : cut + OVERLAP_CHARS])[: len(overlap)] == overlap:
            ids += encode(text[start:cut])[num_overlap_tokens:]
            start = overlap_start
            num_overlap_tokens = len(overlap)
    ids += encode(text[start:])[num_overlap_tokens:]
    return ids
