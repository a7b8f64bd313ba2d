"""Translates between a GGUF file's vocabulary and transformers' tokenizer files."""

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

KEY_PREFIX = "tokenizer.ggml."
CHAT_TEMPLATE_KEY = "tokenizer.chat_template"
HF_TOKENIZER_KEY = "tokenizer.huggingface.json"

# These are the values of GGUF's `token_type`.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

SPECIAL_TOKENS = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
}
"""Maps the stem of each `…_token_id` key to its field in `tokenizer_config.json`."""

EOS_KEY_STEMS = ("eos", "eot", "eom")
"""llama.cpp reads at most three EOS tokens, from the `…_token_id` keys with these stems."""

EOS_LIST_KEY = f"{KEY_PREFIX}eos_token_ids"
"""This key lists any number of EOS tokens. Ollama reads it, and llama.cpp does not."""

_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_LEAD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_REST = rf"{_MARKS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PRE_TOKENIZER_PATTERNS = {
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
"""The patterns by which each byte-level pre-tokenizer splits a text, one after another.

GGUF stores only the pre-tokenizer's name, as `tokenizer.ggml.pre`.
"""

NFC_PRE_TOKENIZERS = ("olmo", "qwen2")
"""These imply that a text is first normalised to NFC."""

IGNORE_MERGES_PRE_TOKENIZERS = ("llama-bpe", "llama3", "tekken")
"""These imply that a word which is in the vocabulary is one token, and by default a BOS token."""

PROBE_TEXT = "It's  12345 words,\n\n\tIT'S camelCase/\nx=1;  7 (été) 日本語。 a\r\n  "
"""Each set of patterns splits this text differently, so it identifies a pre-tokenizer."""


def get_eos_ids(metadata: JsonDict) -> list[int]:
    """Return the EOS tokens that the metadata declares, and then those known by their spelling."""
    declared = [metadata.get(f"{KEY_PREFIX}{stem}_token_id") for stem in EOS_KEY_STEMS]
    tokens = metadata.get(f"{KEY_PREFIX}tokens", ())
    known_tokens = find_known_eos_tokens(tokens)
    known = [token_id for token_id, token in enumerate(tokens) if token in known_tokens]
    unique = dict.fromkeys([*declared, *metadata.get(EOS_LIST_KEY, ()), *known])
    return [token_id for token_id in unique if token_id is not None]


def to_tokenizer_files(metadata: JsonDict, file: str) -> dict[str, str]:
    """Return the text of each tokenizer file by its name. A GGUF file may have no vocabulary."""
    vocab = _remove_prefix(metadata)
    tokens = vocab.get("tokens")
    if not tokens or vocab.get("model") in ("none", "no_vocab"):
        return {}
    config = {}
    for stem, field in SPECIAL_TOKENS.items():
        token_id = vocab.get(f"{stem}_token_id", -1)
        if 0 <= token_id < len(tokens):
            config[field] = tokens[token_id]
    adds_bos = vocab["model"] == "llama" or vocab.get("pre") in IGNORE_MERGES_PRE_TOKENIZERS
    config["add_bos_token"] = vocab.get("add_bos_token", adds_bos)
    config["chat_template"] = _read_chat_templates(metadata)
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    tokenizer_json = metadata.get(HF_TOKENIZER_KEY) or _build_tokenizer(vocab, file).to_str()
    return {"tokenizer.json": tokenizer_json, "tokenizer_config.json": json.dumps(config)}


def _remove_prefix(metadata: JsonDict) -> JsonDict:
    return {key.removeprefix(KEY_PREFIX): value for key, value in metadata.items()}


def _read_chat_templates(metadata: JsonDict) -> str | list[JsonDict] | None:
    templates = {
        key.removeprefix(CHAT_TEMPLATE_KEY).removeprefix(".") or "default": text
        for key, text in metadata.items()
        if key == CHAT_TEMPLATE_KEY or key.startswith(f"{CHAT_TEMPLATE_KEY}.")
    }
    if len(templates) > 1:
        return [{"name": name, "template": text} for name, text in templates.items()]
    return templates.get("default")


def _build_tokenizer(vocab: JsonDict, file: str) -> tokenizers.Tokenizer:
    """Build the tokenizer that the `tokenizer.ggml` keys describe."""
    tokens = vocab["tokens"]
    pre = vocab.get("pre")
    token_types = dict(zip(tokens, vocab.get("token_type", [NORMAL] * len(tokens)), strict=True))
    # A known EOS token is a control token, whatever the file says.
    token_types |= dict.fromkeys(token_types.keys() & KNOWN_EOS_TOKENS, CONTROL)
    if vocab["model"] == "llama":
        scores = zip(tokens, vocab["scores"], strict=True)
        normal_scores = {token: score for token, score in scores if token_types[token] == NORMAL}
        unk_token = next((token for token in token_types if token_types[token] == UNKNOWN), None)
        add_prefix_space = vocab.get("add_space_prefix", True)
        tokenizer = build_sentencepiece_bpe(tokens, normal_scores, unk_token, add_prefix_space)
    elif vocab["model"] == "gpt2" and pre in PRE_TOKENIZER_PATTERNS:
        merges = [tuple(merge.split(" ", 1)) for merge in vocab["merges"]]
        token_ids = {token: token_id for token_id, token in enumerate(tokens)}
        bpe = models.BPE(token_ids, merges, ignore_merges=pre in IGNORE_MERGES_PRE_TOKENIZERS)
        tokenizer = tokenizers.Tokenizer(bpe)
        tokenizer.normalizer = normalizers.NFC() if pre in NFC_PRE_TOKENIZERS else None
        tokenizer.pre_tokenizer = _build_pre_tokenizer(pre)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        raise MoekitError(
            f"{file} has a {vocab['model']!r} tokenizer with the pre-tokenizer {pre!r}, which is "
            "not implemented. Convert it with a newer llama.cpp, or use the original checkpoint."
        )
    tokenizer.add_tokens(
        [
            AddedToken(token, special=token_type != USER_DEFINED, normalized=False)
            for token, token_type in token_types.items()
            if token_type in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    return tokenizer


def _build_pre_tokenizer(name: str) -> Any:
    patterns = PRE_TOKENIZER_PATTERNS[name]
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])


def to_gguf_metadata(tokenizer: Tokenizer | None, eos_ids: set[int], vocab_size: int) -> JsonDict:
    """Describe the tokenizer of a model that has `vocab_size` rows in its embedding.

    The whole of `tokenizer.json` is included too, so that moekit reads it back without loss.
    """
    eos_ids = {token_id for token_id in eos_ids if token_id < vocab_size}
    eos_list: JsonDict = {EOS_LIST_KEY: sorted(eos_ids)} if eos_ids else {}
    if tokenizer is None:
        return {f"{KEY_PREFIX}model": "no_vocab"} | eos_list
    backend = tokenizers.Tokenizer.from_str(tokenizer.tokenizer_json)
    model_fields = json.loads(tokenizer.tokenizer_json)["model"]
    added_tokens = backend.get_added_tokens_decoder()
    if not all(token_id in added_tokens for token_id in range(vocab_size, tokenizer.vocab_size)):
        raise MoekitError("The tokenizer has more tokens than the model. Use the model's own.")
    tokens = [backend.id_to_token(token_id) or f"[PAD{token_id}]" for token_id in range(vocab_size)]

    def get_token_type(token_id: int) -> int:
        if tokens[token_id] == model_fields.get("unk_token"):
            return UNKNOWN
        if token_id in added_tokens:
            return CONTROL if token_id in tokenizer.special_ids else USER_DEFINED
        if model_fields.get("byte_fallback") and tokens[token_id].startswith("<0x"):
            return BYTE
        return UNUSED if backend.id_to_token(token_id) is None else NORMAL

    vocab = {
        "tokens": tokens,
        "token_type": [get_token_type(token_id) for token_id in range(vocab_size)],
        **_describe_bpe(backend, model_fields, tokens),
        "add_bos_token": tokenizer.add_bos_token,
        "add_space_prefix": tokenizer.add_prefix_space,
    }
    for stem, token_id in _get_special_token_ids(tokenizer, eos_ids).items():
        if token_id is not None and token_id < vocab_size:
            vocab[f"{stem}_token_id"] = token_id
    return {
        **{KEY_PREFIX + key: value for key, value in vocab.items()},
        **_describe_chat_templates(tokenizer),
        **eos_list,
        HF_TOKENIZER_KEY: tokenizer.tokenizer_json,
    }


def _describe_bpe(
    backend: tokenizers.Tokenizer, model_fields: JsonDict, tokens: list[str]
) -> JsonDict:
    """Give SentencePiece BPE as a score for each token, and byte-level BPE as its merges."""
    if model_fields["type"] == "BPE" and model_fields.get("byte_fallback"):
        scores: dict[str, float] = {}
        for priority, pair in enumerate(model_fields["merges"]):
            scores.setdefault("".join(pair), -float(priority))
        return {"model": "llama", "scores": [scores.get(token, -1e9) for token in tokens]}

    def split_probe(pre_tokenizer: Any) -> list[str]:
        return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(PROBE_TEXT)]

    if model_fields.get("merges") and backend.pre_tokenizer:
        for name in PRE_TOKENIZER_PATTERNS:
            if split_probe(_build_pre_tokenizer(name)) == split_probe(backend.pre_tokenizer):
                merges = [" ".join(pair) for pair in model_fields["merges"]]
                return {"model": "gpt2", "pre": name, "merges": merges}
    raise MoekitError("GGUF cannot describe this model's tokenizer. Give a folder as --out.")


def _get_special_token_ids(tokenizer: Tokenizer, eos_ids: set[int]) -> dict[str, int | None]:
    token_ids = {
        stem: tokenizer.token_to_id(tokenizer.get_special_token(field))
        for stem, field in SPECIAL_TOKENS.items()
    }
    # There are keys for three EOS tokens, so those that a reader knows by their spelling come last.
    known = find_known_eos_ids(tokenizer)
    by_priority = sorted(eos_ids, key=lambda each: (each != tokenizer.eos_id, each in known, each))
    token_ids.update(zip(EOS_KEY_STEMS, by_priority, strict=False))
    return token_ids


def _describe_chat_templates(tokenizer: Tokenizer) -> JsonDict:
    templates = tokenizer.config.get("chat_template") or []
    if isinstance(templates, str):
        return {CHAT_TEMPLATE_KEY: templates}
    return {
        f"{CHAT_TEMPLATE_KEY}.{each['name']}".removesuffix(".default"): each["template"]
        for each in templates
    }


def iter_export_warnings(tokenizer: Tokenizer, metadata: JsonDict) -> Iterator[str]:
    """Yield a warning for each part of a tokenizer that llama.cpp cannot learn from `metadata`."""

    def format_tokens(token_ids: Iterable[int]) -> str:
        text = ", ".join(repr(tokenizer.decode([token_id])) for token_id in token_ids)
        return shorten(text, 100, placeholder=" …")

    vocab = _remove_prefix(metadata)
    if dropped := range(len(vocab["tokens"]), tokenizer.vocab_size):
        yield (
            "Added tokens that have no row in the embedding are left out: "
            f"{format_tokens(dropped)}."
        )

    llama_cpp_eos_ids = get_eos_ids(metadata | {EOS_LIST_KEY: ()})
    if ignored := [each for each in get_eos_ids(metadata) if each not in llama_cpp_eos_ids]:
        yield f"llama.cpp reads three EOS tokens, so it will not stop at {format_tokens(ignored)}."

    token_types = zip(vocab["tokens"], vocab["token_type"], strict=True)
    added = [token for token, token_type in token_types if token_type in (CONTROL, USER_DEFINED)]
    text = f"{PROBE_TEXT}\N{LATIN SMALL LIGATURE FI} {' '.join(added)} a"
    rebuilt = _build_tokenizer(vocab, "The file")
    if rebuilt.encode(text).ids != tokenizer.encode_with_special_tokens(text):
        yield (
            "GGUF cannot state how this tokenizer normalises text or treats spaces, so llama.cpp "
            "will tokenize some texts differently. moekit will not."
        )
