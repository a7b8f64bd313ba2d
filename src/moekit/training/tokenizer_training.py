"""A new tokenizer: byte-level BPE, as DeepSeekMoE's is."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from moekit.utils.files import write_json

END_OF_TEXT = "<|end_of_text|>"
CHARACTERS = 2 * 10**8
"""Merges are learned from at most this much, taken evenly from the start of each corpus."""


def train_tokenizer(corpora: Sequence[Iterable[str]], size: int, folder: Path) -> None:
    def sample() -> Iterator[str]:
        for texts in corpora:
            left = CHARACTERS // len(corpora)
            for text in texts:
                yield text
                if (left := left - len(text)) <= 0:
                    break

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sample(), trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
    write_json(folder / "tokenizer_config.json", settings)
