"""Reading a checkpoint's tokenizer files, as transformers and SentencePiece read them."""

import fnmatch
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from moekit.errors import MoekitError
from moekit.utils.files import read_json

CHAT_TEMPLATE_FILE = "chat_template.jinja"
ADDITIONAL_TEMPLATE_FILES = "additional_chat_templates/*.jinja"
VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model*"]
TOKENIZER_FILES = [
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    CHAT_TEMPLATE_FILE,
    ADDITIONAL_TEMPLATE_FILES,
]
METASPACE = "▁"

JsonObject = dict[str, Any]


def find_tokenizer_files(folder: Path) -> dict[str, Path]:
    """Return a folder's tokenizer files and chat templates, keyed by their relative paths."""
    paths = (path for pattern in TOKENIZER_FILES for path in sorted(folder.glob(pattern)))
    return {path.relative_to(folder).as_posix(): path for path in paths}


def overlay_tokenizer_files(
    base: Mapping[str, Path], adapter: Mapping[str, Path]
) -> dict[str, Path]:
    """Combine an adapter's tokenizer files with those of its base model.

    An adapter with a vocabulary replaces the tokenizer. Otherwise its files override the base's.
    """
    if _find_vocabulary(adapter):
        return dict(adapter)
    has_template = "chat_template" in _read_optional_json(adapter, "tokenizer_config.json")
    kept = {n: path for n, path in base.items() if not (has_template and n.endswith(".jinja"))}
    return kept | dict(adapter)


def read_tokenizer(files: Mapping[str, Path]) -> tuple[Tokenizer, JsonObject] | None:
    """Return the tokenizer and its merged config, or None if there is no vocabulary file."""
    if (path := _find_vocabulary(files)) is None:
        return None
    config = _read_optional_json(files, "special_tokens_map.json")
    config = config | _read_optional_json(files, "tokenizer_config.json")
    load = _load_tokenizer_json if path.suffix == ".json" else _load_sentencepiece
    try:
        backend, defaults = load(path)
    except Exception as error:  # The tokenizers package raises nothing narrower.
        raise MoekitError(f"Cannot read {path} ({error}). Download it again.") from error

    config |= _read_chat_templates(files)
    added_tokens = _read_optional_json(files, "added_tokens.json")
    _add_declared_tokens(backend, config, added_tokens, path.parent)
    if config.get("legacy") is False and "Prepend" in repr(backend.normalizer):
        # Only the start of the text gets a prefix space, and not the text after a special token.
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.no_truncation()
    backend.no_padding()
    return backend, defaults | config


def _find_vocabulary(files: Mapping[str, Path]) -> Path | None:
    names = [name for pattern in VOCABULARY_FILES for name in fnmatch.filter(files, pattern)]
    return files[names[0]] if names else None


def _read_optional_json(files: Mapping[str, Path], name: str) -> JsonObject:
    return read_json(files[name]) if name in files else {}


def _read_chat_templates(files: Mapping[str, Path]) -> JsonObject:
    """Return the chat template files as the `chat_template` entry that they override."""
    paths = {files[CHAT_TEMPLATE_FILE]: "default"} if CHAT_TEMPLATE_FILE in files else {}
    others = {
        files[name]: Path(name).stem for name in fnmatch.filter(files, ADDITIONAL_TEMPLATE_FILES)
    }
    named = []
    for path, name in (paths | others).items():
        try:
            named.append({"name": name, "template": path.read_text("utf-8-sig")})
        except ValueError as error:
            raise MoekitError(f"Cannot read {path} ({error}). Save it as UTF-8.") from error
    if len(named) == len(paths) == 1:
        return {"chat_template": named[0]["template"]}
    return {"chat_template": named} if named else {}


def _load_tokenizer_json(path: Path) -> tuple[Tokenizer, JsonObject]:
    definition = path.read_text("utf-8-sig")
    if '"ByteFallback"' in definition:
        # SentencePiece merges runs of spaces last, but some conversions list those merges first.
        fields = json.loads(definition)
        merges = fields["model"].get("merges", [])
        merges.sort(key=lambda merge: not "".join(merge).strip(METASPACE + " "))
        definition = json.dumps(fields)
    return Tokenizer.from_str(definition), {}


def _load_sentencepiece(path: Path) -> tuple[Tokenizer, JsonObject]:
    """Return a SentencePiece model's BPE, and what its `tokenizer_config.json` would hold."""
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    pieces = [*map(model.id_to_piece, range(model.get_piece_size()))]
    controls = [piece for index, piece in enumerate(pieces) if model.is_control(index)]
    scores = {p: model.get_score(i) for i, p in enumerate(pieces) if not model.is_control(i)}
    unk_token, bos, eos = map(model.id_to_piece, (model.unk_id(), model.bos_id(), model.eos_id()))
    backend = build_sentencepiece_bpe(pieces, scores, unk_token, add_prefix_space=True)
    backend.add_special_tokens([unk_token, *controls])
    return backend, {"bos_token": bos, "eos_token": eos, "add_bos_token": True}


def build_sentencepiece_bpe(
    pieces: list[str], scores: dict[str, float], unk_token: str | None, add_prefix_space: bool
) -> Tokenizer:
    """Build the BPE tokenizer that is equivalent to a SentencePiece vocabulary.

    Adjacent pieces merge into the piece with the highest score. No merge produces a piece that
    has no score.
    """
    ids = {piece: index for index, piece in enumerate(pieces)}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unk_token, byte_fallback=True))
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", METASPACE)]
    if add_prefix_space:
        steps.insert(0, normalizers.Prepend(METASPACE))
    decoder_steps = [decoders.Replace(METASPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.normalizer = normalizers.Sequence(steps)
    backend.decoder = decoders.Sequence(
        [*decoder_steps, decoders.Strip(" ", int(add_prefix_space))]
    )
    return backend


def _add_declared_tokens(
    backend: Tokenizer, config: JsonObject, added_tokens: JsonObject, folder: Path
) -> None:
    """Add the tokens that a fine-tuned model lists in its config files but not its vocabulary."""
    declared: dict[int, JsonObject] = {i: {"content": text} for text, i in added_tokens.items()}
    declared |= {int(i): token for i, token in config.get("added_tokens_decoder", {}).items()}
    known = backend.get_added_tokens_decoder()
    for token_id in sorted(declared.keys() - known.keys()):
        token: JsonObject = {"normalized": False, **declared[token_id]}
        backend.add_tokens([AddedToken(**token)])
        if backend.token_to_id(text := token["content"]) != token_id:
            raise MoekitError(
                f"The tokenizer files in {folder} disagree on the id of {text!r}. "
                "Use files that come from one model."
            )
