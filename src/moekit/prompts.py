"""Whatever a user gives as a prompt, as token ids that the model can take."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from moekit.config import ModelConfig
from moekit.errors import MoekitError
from moekit.text.chat import ChatFormat
from moekit.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | np.ndarray | torch.Tensor

LONGEST_TOKEN = 64
"""Characters. Text that averages more than this for each token is refused without encoding it."""


def is_batch(prompt: object) -> bool:
    if isinstance(prompt, np.ndarray | torch.Tensor):
        return prompt.ndim > 1
    return isinstance(prompt, list | tuple) and all(
        isinstance(item, str | list | tuple) or np.ndim(item) for item in prompt[:1]
    )


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(m, Mapping) for m in prompt[:1])


class Prompts:
    def __init__(
        self,
        config: ModelConfig,
        context: int,
        tokenizer: Tokenizer | None = None,
        mistral_layout: bool = False,
    ) -> None:
        self.config, self.context, self.tokenizer = config, context, tokenizer
        self.chat_format = ChatFormat(tokenizer, mistral_layout) if tokenizer else None

    @property
    def can_chat(self) -> bool:
        return self.chat_format is not None and self.chat_format.exists

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise MoekitError(
                "This model has no tokenizer.json or tokenizer.model, so it cannot read or write "
                "text. Add one to its folder, or use token ids from Python."
            )
        return self.tokenizer

    def raw(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_huge(len(prompt))
            return self._checked(self.require_tokenizer().encode_prompt(prompt))
        ids = prompt.tolist() if isinstance(prompt, np.ndarray | torch.Tensor) else prompt
        if isinstance(ids, list | tuple | range):
            with suppress(TypeError):
                return self._checked([operator.index(token) for token in ids])
        raise MoekitError(
            f"Cannot use {prompt!r:.50} as a prompt. Give text or a list of token ids; "
            "messages go to `chat`."
        )

    def conversation(self, messages: Any) -> list[int]:
        self.require_tokenizer()
        assert self.chat_format is not None
        self._refuse_huge(len(str(messages)))
        return self._checked(self.chat_format.encode(messages))

    def _refuse_huge(self, characters: int) -> None:
        if characters > LONGEST_TOKEN * max(self.context, 1024):
            raise self._too_long(f"about {characters:,} characters")

    def _checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise MoekitError("The prompt is empty. Give at least one token.")
        if len(ids) > self.context:
            raise self._too_long(f"{len(ids):,} tokens")
        for token in (min(ids), max(ids)):
            if not 0 <= token < self.config.vocab_size:
                raise MoekitError(
                    f"The token id {token} is outside the vocabulary. "
                    f"Use ids from 0 to {self.config.vocab_size - 1}."
                )
        return ids

    def _too_long(self, length: str) -> MoekitError:
        raisable = self.context < self.config.context
        remedy = f", or raise --context (up to {self.config.context:,})" if raisable else ""
        return MoekitError(
            f"The prompt has {length}, and the context holds {self.context:,} tokens. "
            f"Shorten it{remedy}."
        )
