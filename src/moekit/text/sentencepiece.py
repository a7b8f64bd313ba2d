"""Mistral's `tokenizer.model`, for checkpoints that come without a `tokenizer.json`."""

from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import models, normalizers


def convert(path: Path) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """The same BPE, and the settings that a `tokenizer_config.json` would hold."""
    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    ids = {model.id_to_piece(i): i for i in range(model.get_piece_size())}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ids, key=lambda piece: -model.get_score(ids[piece]))
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids and not model.is_control(ids[piece])
    ]
    unknown, bos, eos = map(model.id_to_piece, (model.unk_id(), model.bos_id(), model.eos_id()))
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.add_special_tokens([unknown, *(piece for piece in ids if model.is_control(ids[piece]))])
    return backend, {"bos_token": bos, "eos_token": eos, "add_bos_token": True}
