"""Whatever a user gives as a prompt, as token ids that the model can take."""

import operator
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from moekit.config import ModelConfig
from moekit.errors import MoekitError, PromptTooLong
from moekit.text.chat import ChatFormat, Ending
from moekit.text.tokenizer import Tokenizer
from moekit.text.tools import Tool

if TYPE_CHECKING:
    from moekit.text.grammar import Grammars

Prompt = str | Sequence[int] | np.ndarray | torch.Tensor

LONGEST_TOKEN = 64
"""Characters. Text that averages more than this for each token is refused without encoding it."""

SLICE_CHARACTERS, SLICE_SLACK = 2**16, 64
"""Long text is first counted in slices, each of whose cuts may cost this many tokens."""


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
        eos_ids: Collection[int] = (),
        mistral_layout: bool = False,
    ) -> None:
        self.config, self.context, self.tokenizer = config, context, tokenizer
        self.eos_ids = eos_ids
        self.chat_format = ChatFormat(tokenizer, mistral_layout) if tokenizer else None

    @property
    def can_chat(self) -> bool:
        return self.chat_format is not None and self.chat_format.exists

    @cached_property
    def grammars(self) -> "Grammars":
        from moekit.text.grammar import Grammars  # which plain requests need not wait for

        return Grammars(self.require_tokenizer(), self.config.vocab_size, self.eos_ids)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise MoekitError(
                "This model has no tokenizer.json or tokenizer.model, so it cannot read or write "
                "text. Add one to its folder, or use token ids from Python."
            )
        return self.tokenizer

    def require_chat_format(self) -> ChatFormat:
        self.require_tokenizer()
        assert self.chat_format is not None
        return self.chat_format

    def raw(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_long(prompt)
            return self._checked(self.require_tokenizer().encode_prompt(prompt))
        ids = prompt.tolist() if isinstance(prompt, np.ndarray | torch.Tensor) else prompt
        if isinstance(ids, list | tuple | range):
            with suppress(TypeError):
                return self._checked([operator.index(token) for token in ids])
        raise MoekitError(
            f"Cannot use {prompt!r:.50} as a prompt. Give text or a list of token ids; "
            "messages go to `chat`."
        )

    def conversation(
        self,
        messages: Any,
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
        ending: Ending = Ending.GENERATION_PROMPT,
    ) -> list[int]:
        chat_format = self.require_chat_format()
        try:
            self._refuse_huge(len(str((messages, tools, options))))
            ids = chat_format.encode(messages, tools, options, ending, self._refuse_long)
            return self._checked(ids)
        except RecursionError:
            raise MoekitError("The conversation's JSON nests too deeply. Flatten it.") from None

    def _refuse_long(self, text: str) -> None:
        """Tokenizing takes some 200 bytes a character, so stop once the context is passed."""
        self._refuse_huge(len(text))
        if len(text) <= max(self.context, SLICE_CHARACTERS):
            return
        tokenizer, count = self.require_tokenizer(), 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            count += len(tokenizer.encode_markup(text[start : start + SLICE_CHARACTERS]))
            if (count := count - SLICE_SLACK) > self.context:
                raise self._too_long(f"more than {count:,} tokens")

    def _refuse_huge(self, characters: int) -> None:
        if characters > LONGEST_TOKEN * max(self.context, 1024):
            raise self._too_long(f"about {characters:,} characters")

    def _checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise MoekitError("The prompt is empty. Give at least one token.")
        if len(ids) > self.context:
            raise self._too_long(f"{len(ids):,} tokens")
        self.check_vocabulary(ids)
        return ids

    def check_vocabulary(self, ids: Collection[int]) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.config.vocab_size:
                raise MoekitError(
                    f"The token id {token} is outside the vocabulary. "
                    f"Use ids from 0 to {self.config.vocab_size - 1}."
                )

    def _too_long(self, length: str) -> PromptTooLong:
        raisable = self.context < self.config.context
        remedy = f", or raise --context (up to {self.config.context:,})" if raisable else ""
        return PromptTooLong(
            f"The prompt has {length}, and the context holds {self.context:,} tokens. "
            f"Shorten it{remedy}."
        )
