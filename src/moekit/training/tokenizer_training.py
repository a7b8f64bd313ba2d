"""Training of a new byte-level BPE tokenizer, which is the kind that DeepSeekMoE uses."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from moekit.utils.files import write_json

EOS_TOKEN = "<|end_of_text|>"
MAX_TRAINING_CHARS = 2 * 10**8
"""Merges are learned from about this much text, taken equally from the start of each corpus."""


def train_tokenizer(corpora: Sequence[Iterable[str]], vocab_size: int, folder: Path) -> None:
    """Train a tokenizer, and write its files to `folder`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[EOS_TOKEN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_iter_training_texts(corpora), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": EOS_TOKEN}
    write_json(folder / "tokenizer_config.json", config)


def _iter_training_texts(corpora: Sequence[Iterable[str]]) -> Iterator[str]:
    for texts in corpora:
        remaining_chars = MAX_TRAINING_CHARS // len(corpora)
        for text in texts:
            yield text
            remaining_chars -= len(text)
            if remaining_chars <= 0:
                break
