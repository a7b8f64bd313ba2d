"""A GGUF file's tokenizer as the files of a folder, and the other way round."""

import json
from collections.abc import Iterable, Iterator
from textwrap import shorten
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from moekit.checkpoint.config_reader import JsonDict
from moekit.errors import MoekitError
from moekit.text.tokenizer import (
    KNOWN_EOS_TOKENS,
    Tokenizer,
    find_known_eos_ids,
    find_known_eos_tokens,
)
from moekit.text.tokenizer_files import build_sentencepiece_bpe

KEY_PREFIX, CHAT_TEMPLATE_KEY = "tokenizer.ggml.", "tokenizer.chat_template"
HF_TOKENIZER_KEY = "tokenizer.huggingface.json"
NORMAL, UNKNOWN, CONTROL, ADDED, UNUSED, BYTE = range(1, 7)
NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
ENDINGS = ("eos", "eot", "eom")
ALL_ENDINGS = f"{KEY_PREFIX}eos_token_ids"
"""A list of any length, which Ollama reads and llama.cpp does not."""

_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_LEAD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_REST = rf"{_MARKS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPLITS = {
    **dict.fromkeys(["gpt-2", "olmo"], (_GPT2,)),
    **dict.fromkeys(["refact", "starcoder", "smollm"], (r"\p{N}", _GPT2)),
    "qwen2": (rf"{_WORDS}|\p{{N}}|{_REST}",),
    **dict.fromkeys(["llama-bpe", "llama3"], (rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}",)),
    "tekken": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|"
        + _REST.replace(r"[\r\n]*", r"[\r\n/]*"),
    ),
    "deepseek-llm": (
        r"[\r\n]",
        r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10D0}-\x{10FF}]]+",
        r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
        r"\s+$",
        r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+",
        r"\p{N}",
    ),
}
"""A byte-level tokenizer's patterns, which cut a text up in turn. GGUF stores only their name."""

COMPOSING, WHOLE_WORDS = ("olmo", "qwen2"), ("llama-bpe", "llama3", "tekken")
PROBE = "It's  12345 words,\n\n\tIT'S camelCase/\nx=1;  7 (été) 日本語。 a\r\n  "
"""Each set of patterns cuts this differently."""


def get_eos_ids(metadata: JsonDict) -> list[int]:
    stated = (metadata.get(f"{KEY_PREFIX}{key}_token_id") for key in ENDINGS)
    tokens = metadata.get(f"{KEY_PREFIX}tokens", ())
    spelled = find_known_eos_tokens(tokens)
    found = (index for index, token in enumerate(tokens) if token in spelled)
    ids = dict.fromkeys([*stated, *metadata.get(ALL_ENDINGS, ()), *found])
    return [index for index in ids if index is not None]


def to_tokenizer_files(metadata: JsonDict, file: str) -> dict[str, str]:
    """Nothing, for a file that has no vocabulary."""
    given = {key.removeprefix(KEY_PREFIX): value for key, value in metadata.items()}
    if not (tokens := given.get("tokens")) or given.get("model") in ("none", "no_vocab"):
        return {}
    ids = {name: given.get(f"{key}_token_id", -1) for key, name in NAMED.items()}
    settings = {name: tokens[i] for name, i in ids.items() if 0 <= i < len(tokens)}
    adds_bos = given["model"] == "llama" or given.get("pre") in WHOLE_WORDS
    settings["add_bos_token"] = given.get("add_bos_token", adds_bos)
    templates = {
        key.removeprefix(CHAT_TEMPLATE_KEY)[1:] or "default": text
        for key, text in metadata.items()
        if key == CHAT_TEMPLATE_KEY or key.startswith(f"{CHAT_TEMPLATE_KEY}.")
    }
    named = [{"name": name, "template": text} for name, text in templates.items()]
    settings["chat_template"] = named if len(named) > 1 else templates.get("default")
    definition = metadata.get(HF_TOKENIZER_KEY) or _rebuilt(given, file).to_str()
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return {"tokenizer.json": definition, "tokenizer_config.json": json.dumps(settings)}


def _rebuilt(given: JsonDict, file: str) -> tokenizers.Tokenizer:
    tokens, splits = given["tokens"], given.get("pre")
    kinds = dict(zip(tokens, given.get("token_type", [NORMAL] * len(tokens)), strict=True))
    kinds |= dict.fromkeys(kinds.keys() & KNOWN_EOS_TOKENS, CONTROL)  # whatever the file says
    if given["model"] == "llama":
        scores = zip(tokens, given["scores"], strict=True)
        unknown = next((token for token, kind in kinds.items() if kind == UNKNOWN), None)
        merged = {token: score for token, score in scores if kinds[token] == NORMAL}
        backend = build_sentencepiece_bpe(
            tokens, merged, unknown, given.get("add_space_prefix", True)
        )
    elif given["model"] == "gpt2" and splits in SPLITS:
        merges = [(*merge.split(" ", 1),) for merge in given["merges"]]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        backend = tokenizers.Tokenizer(
            models.BPE(vocabulary, merges, ignore_merges=splits in WHOLE_WORDS)
        )
        backend.normalizer = normalizers.NFC() if splits in COMPOSING else None
        backend.pre_tokenizer, backend.decoder = _splitter(splits), decoders.ByteLevel()
    else:
        raise MoekitError(
            f"{file} has a {given['model']!r} tokenizer that cuts text up as {splits!r}, which is "
            "not implemented. Convert it with a newer llama.cpp, or use the original checkpoint."
        )
    backend.add_tokens(
        [
            AddedToken(token, special=kind != ADDED, normalized=False)
            for token, kind in kinds.items()
            if kind in (UNKNOWN, CONTROL, ADDED)
        ]
    )
    return backend


def _splitter(name: str) -> Any:
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[name]]
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])


def to_gguf_metadata(tokenizer: Tokenizer | None, eos_ids: set[int], size: int) -> JsonDict:
    """For a model of `size` tokens. The tokenizer's own definition goes in too, for moekit."""
    eos_ids = {index for index in eos_ids if index < size}
    endings: JsonDict = {ALL_ENDINGS: sorted(eos_ids)} if eos_ids else {}
    if tokenizer is None:
        return {f"{KEY_PREFIX}model": "no_vocab"} | endings
    backend = tokenizers.Tokenizer.from_str(tokenizer.tokenizer_json)
    fields, added = (
        json.loads(tokenizer.tokenizer_json)["model"],
        backend.get_added_tokens_decoder(),
    )
    if not all(index in added for index in range(size, tokenizer.vocab_size)):
        raise MoekitError("The tokenizer has more tokens than the model. Use the model's own.")
    tokens = [backend.id_to_token(index) or f"[PAD{index}]" for index in range(size)]

    def kind(index: int) -> int:
        if tokens[index] == fields.get("unk_token"):
            return UNKNOWN
        if index in added:
            return CONTROL if index in tokenizer.special_ids else ADDED
        if fields.get("byte_fallback") and tokens[index].startswith("<0x"):
            return BYTE
        return UNUSED if backend.id_to_token(index) is None else NORMAL

    keys = {"tokens": tokens, "token_type": [*map(kind, range(size))]}
    keys |= _rules(backend, fields, tokens) | {"add_bos_token": tokenizer.add_bos_token}
    keys |= {"add_space_prefix": tokenizer.add_prefix_space}
    ids = {
        key: tokenizer.token_to_id(tokenizer.get_special_token(name)) for key, name in NAMED.items()
    }
    # There are keys for three, so those that a reader finds by their spelling come last.
    spelled = find_known_eos_ids(tokenizer)
    ends = sorted(eos_ids, key=lambda i: (i != tokenizer.eos_id, i in spelled, i))
    ids |= zip(ENDINGS, ends, strict=False)
    metadata: JsonDict = {KEY_PREFIX + key: value for key, value in keys.items()}
    metadata |= {
        f"{KEY_PREFIX}{key}_token_id": i for key, i in ids.items() if i is not None and i < size
    }
    given = tokenizer.config.get("chat_template") or []
    for each in [{"name": "default", "template": given}] if isinstance(given, str) else given:
        metadata[f"{CHAT_TEMPLATE_KEY}.{each['name']}".removesuffix(".default")] = each["template"]
    return metadata | endings | {HF_TOKENIZER_KEY: tokenizer.tokenizer_json}


def iter_export_warnings(tokenizer: Tokenizer, metadata: JsonDict) -> Iterator[str]:
    """Sentences on what llama.cpp will not learn of a tokenizer from its metadata."""

    def spelled(ids: Iterable[int]) -> str:
        return shorten(", ".join(repr(tokenizer.decode([i])) for i in ids), 100, placeholder=" …")

    given = {key.removeprefix(KEY_PREFIX): value for key, value in metadata.items()}
    tokens = given["tokens"]
    if beyond := range(len(tokens), tokenizer.vocab_size):
        yield f"Added tokens that have no row in the embedding are left out: {spelled(beyond)}."
    heeded = get_eos_ids(metadata | {ALL_ENDINGS: ()})
    if unheeded := [index for index in get_eos_ids(metadata) if index not in heeded]:
        yield f"llama.cpp reads three end tokens, so it will not stop at {spelled(unheeded)}."
    kinds = zip(tokens, given["token_type"], strict=True)
    added = " ".join(token for token, kind in kinds if kind in (CONTROL, ADDED))
    text = f"{PROBE}\N{LATIN SMALL LIGATURE FI} {added} a"
    if _rebuilt(given, "The file").encode(text).ids != tokenizer.encode_with_special_tokens(text):
        yield (
            "GGUF cannot state how this tokenizer normalises text or treats spaces, so llama.cpp "
            "will tokenize some texts differently. moekit will not."
        )


def _rules(backend: tokenizers.Tokenizer, fields: JsonDict, tokens: list[str]) -> JsonDict:
    if fields["type"] == "BPE" and fields.get("byte_fallback"):
        ranks: dict[str, float] = {}
        for rank, pair in enumerate(fields["merges"]):
            ranks.setdefault("".join(pair), -float(rank))
        return {"model": "llama", "scores": [ranks.get(token, -1e9) for token in tokens]}

    def pieces(splitter: Any) -> list[str]:
        return [piece for piece, _ in splitter.pre_tokenize_str(PROBE)]

    for name in SPLITS if fields.get("merges") and backend.pre_tokenizer else ():
        if pieces(_splitter(name)) == pieces(backend.pre_tokenizer):
            return {"model": "gpt2", "pre": name, "merges": [*map(" ".join, fields["merges"])]}
    raise MoekitError("GGUF cannot describe this model's tokenizer. Give a folder as --out.")
