"""The files that define a tokenizer, read as transformers and SentencePiece would read them."""

import fnmatch
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from moekit.errors import MoekitError
from moekit.utils.files import read_json

CHAT_TEMPLATE_FILE, OTHER_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer.model*",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    CHAT_TEMPLATE_FILE,
    OTHER_TEMPLATES,
]
SPACE = "▁"

Settings = dict[str, Any]


def find_tokenizer_files(folder: Path) -> dict[str, Path]:
    """A folder's tokenizer and templates, by their names within it."""
    paths = (path for pattern in TOKENIZER_FILES for path in sorted(folder.glob(pattern)))
    return {path.relative_to(folder).as_posix(): path for path in paths}


def overlay_tokenizer_files(base: Mapping[str, Path], own: Mapping[str, Path]) -> dict[str, Path]:
    """An adapter's files: a whole tokenizer, or else settings and templates for its base's."""
    if _vocabulary(own):
        return dict(own)
    has_template = "chat_template" in _json(own, "tokenizer_config.json")
    kept = {n: path for n, path in base.items() if not (has_template and n.endswith(".jinja"))}
    return kept | dict(own)


def read_tokenizer(files: Mapping[str, Path]) -> tuple[Tokenizer, Settings] | None:
    if (path := _vocabulary(files)) is None:
        return None
    settings = _json(files, "special_tokens_map.json") | _json(files, "tokenizer_config.json")
    try:
        backend, defaults = _from_json(path) if path.suffix == ".json" else _from_pieces(path)
    except Exception as error:  # the tokenizers package raises nothing narrower
        raise MoekitError(f"Cannot read {path} ({error}). Download it again.") from error

    settings |= _templates(files)
    _add_declared_tokens(backend, settings, _json(files, "added_tokens.json"), path.parent)
    if settings.get("legacy") is False and "Prepend" in repr(backend.normalizer):
        # Only the start of the text gets a space then, and not each stretch after a special token.
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.no_truncation()
    backend.no_padding()
    return backend, defaults | settings


def _vocabulary(files: Mapping[str, Path]) -> Path | None:
    names = [name for pattern in TOKENIZER_FILES[:2] for name in fnmatch.filter(files, pattern)]
    return files[names[0]] if names else None


def _json(files: Mapping[str, Path], name: str) -> Settings:
    return read_json(files[name]) if name in files else {}


def _templates(files: Mapping[str, Path]) -> Settings:
    """Those that are files of their own, as the setting that they override."""
    paths = {files[CHAT_TEMPLATE_FILE]: "default"} if CHAT_TEMPLATE_FILE in files else {}
    others = {files[name]: Path(name).stem for name in fnmatch.filter(files, OTHER_TEMPLATES)}
    named = []
    for path, name in (paths | others).items():
        try:
            named.append({"name": name, "template": path.read_text("utf-8-sig")})
        except ValueError as error:
            raise MoekitError(f"Cannot read {path} ({error}). Save it as UTF-8.") from error
    if len(named) == len(paths) == 1:
        return {"chat_template": named[0]["template"]}
    return {"chat_template": named} if named else {}


def _from_json(path: Path) -> tuple[Tokenizer, Settings]:
    definition = path.read_text("utf-8-sig")
    if '"ByteFallback"' in definition:
        # SentencePiece joins runs of spaces after all else. Some conversions do that first.
        fields = json.loads(definition)
        fields["model"].get("merges", []).sort(key=lambda m: not "".join(m).strip(SPACE + " "))
        definition = json.dumps(fields)
    return Tokenizer.from_str(definition), {}


def _from_pieces(path: Path) -> tuple[Tokenizer, Settings]:
    """SentencePiece's BPE, and the settings that a `tokenizer_config.json` would hold."""
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    pieces = [*map(model.id_to_piece, range(model.get_piece_size()))]
    controls = [piece for index, piece in enumerate(pieces) if model.is_control(index)]
    scores = {p: model.get_score(i) for i, p in enumerate(pieces) if not model.is_control(i)}
    unknown, bos, eos = map(model.id_to_piece, (model.unk_id(), model.bos_id(), model.eos_id()))
    backend = build_sentencepiece_bpe(pieces, scores, unknown, adds_space=True)
    backend.add_special_tokens([unknown, *controls])
    return backend, {"bos_token": bos, "eos_token": eos, "add_bos_token": True}


def build_sentencepiece_bpe(
    pieces: list[str], scores: dict[str, float], unknown: str | None, adds_space: bool
) -> Tokenizer:
    """Neighbours merge into the piece of the highest score. One without a score is never made."""
    ids = {piece: index for index, piece in enumerate(pieces)}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    steps = [normalizers.Prepend(SPACE)] * adds_space + [normalizers.Replace(" ", SPACE)]
    undoing = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.normalizer = normalizers.Sequence(steps)
    backend.decoder = decoders.Sequence([*undoing, decoders.Strip(" ", int(adds_space))])
    return backend


def _add_declared_tokens(
    backend: Tokenizer, settings: Settings, listed: Settings, folder: Path
) -> None:
    """A fine-tune may list its new tokens beside the tokenizer instead of inside it."""
    declared: dict[int, Settings] = {i: {"content": text} for text, i in listed.items()}
    declared |= {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    known = backend.get_added_tokens_decoder()
    for token_id in sorted(declared.keys() - known.keys()):
        token: Settings = {"normalized": False, **declared[token_id]}
        backend.add_tokens([AddedToken(**token)])
        if backend.token_to_id(text := token["content"]) != token_id:
            raise MoekitError(
                f"The tokenizer files in {folder} disagree on the id of {text!r}. "
                "Use files that come from one model."
            )
