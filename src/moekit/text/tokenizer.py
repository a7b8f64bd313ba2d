"""A checkpoint's tokenizer, which keeps users' text apart from special tokens."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from moekit.errors import MoekitError
from moekit.files import read_json

GUARD = "\ufdd0\ufdef\ufdd7\ufde3"
"""Noncharacters that break up a special token's spelling. They go again before the BPE."""

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_MOVED = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(b): b for b in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_MOVED)}
"""Byte-level BPE's alphabet."""


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> None:
        self._backend, self.settings = backend, settings
        self._added = backend.get_added_tokens_decoder()
        specials = [token for token in self._added.values() if token.special]
        # Special tokens must be matched before normalisation, while the guards are in place.
        backend.add_special_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in specials
            ]
        )
        backend.no_truncation()
        backend.no_padding()
        steps = [normalizers.Replace(GUARD, ""), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)

        starts = (f"{re.escape(t.content[0])}(?={re.escape(t.content[1:])})" for t in specials)
        self._special = re.compile("|".join(starts) or "(?!)")
        self._byte_level = "ByteLevel" in repr(backend.decoder)
        self.adds_space = self.token_bytes(self.encode("a")[0]).startswith(b" ")
        self._merges_space = self.adds_space and self.encode(" a") == self.encode("a")
        self.bos_id, self.eos_id = (
            self.id_of(self.named(f"{end}_token")) for end in ("bos", "eos")
        )
        written = backend.encode("a").ids[:1] == [self.bos_id]
        self.adds_bos = self.bos_id is not None and (written or bool(settings.get("add_bos_token")))

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer | None":
        settings = read_json(folder / "special_tokens_map.json")
        settings |= read_json(folder / "tokenizer_config.json")
        if (template := folder / "chat_template.jinja").exists():
            settings["chat_template"] = template.read_text("utf-8-sig")
        candidates = [*folder.glob("tokenizer.json"), *sorted(folder.glob("tokenizer.model*"))]
        if not candidates:
            return None
        path = candidates[0]
        try:
            if path.suffix == ".json":
                backend = tokenizers.Tokenizer.from_str(_spaces_last(path.read_text("utf-8-sig")))
            else:
                from moekit.text.sentencepiece import convert

                backend, defaults = convert(path)
                settings = defaults | settings
        except Exception as error:  # the tokenizers package raises nothing narrower
            raise MoekitError(f"Cannot read {path} ({error}). Download it again.") from error
        return cls(backend, settings)

    def named(self, name: str) -> str:
        """The spelling of a token such as `bos_token`."""
        token = self.settings.get(name) or ""
        return str(token["content"] if isinstance(token, dict) else token)

    def id_of(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def guard(self, text: str) -> str:
        """Text in which `encode_markup` will find no special token."""
        return self._special.sub(lambda first: first.group() + GUARD, text)

    def encode(self, text: str) -> list[int]:
        """Text as text: a special token's spelling is ordinary characters. Nothing is added."""
        return self.encode_markup(self.guard(text))

    def encode_markup(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MoekitError("The text is not valid Unicode. Save or send it as UTF-8.") from error
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return ids

    def encode_turn(self, text: str) -> list[int]:
        """As SentencePiece does it, which adds its space even to text that starts with one."""
        return self.encode(" " + text if self._merges_space and text.startswith(" ") else text)

    def encode_prompt(self, text: str) -> list[int]:
        """A raw prompt: special tokens are read as such, and a model that wants a BOS gets one."""
        ids = self.encode_markup(text)
        if self.bos_id is not None and self.adds_bos and ids[:1] != [self.bos_id]:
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
        return text.removeprefix(" ") if self.adds_space else text


def _spaces_last(definition: str) -> str:
    """SentencePiece joins runs of spaces after all else. Some conversions do that first."""
    if '"ByteFallback"' not in definition:
        return definition
    fields = json.loads(definition)
    fields["model"].get("merges", []).sort(key=lambda merge: not "".join(merge).strip("▁ "))
    return json.dumps(fields)
