"""`load`, and the object that it returns."""

import os
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from pathlib import Path
from typing import Any, overload

import torch

from moekit import DEFAULT_MODEL, console, hardware
from moekit.checkpoint import formats
from moekit.checkpoint.families import read_config
from moekit.checkpoint.load import read_model
from moekit.checkpoint.source import locate
from moekit.checkpoint.tensors import Checkpoint
from moekit.completion import Awaited, Completion, Generation, Scoring, Stream
from moekit.engine.engine import Engine
from moekit.engine.runner import Runner, plan_cache
from moekit.engine.sampling import GENERATION_CONFIG, Sampling
from moekit.errors import MoekitError
from moekit.files import read_json
from moekit.ops.cpu import libraries
from moekit.prompts import Prompt, Prompts, is_batch, is_conversation
from moekit.text.chat import Message
from moekit.text.tokenizer import Tokenizer
from moekit.text.tokenizer_files import TOKENIZER_FILES

STEP_TOKENS = 512


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    weights: str = "auto",
    device: str = "auto",
    *,
    context: int | None = None,
    threads: int | None = None,
    step_tokens: int = STEP_TOKENS,
) -> "LLM":
    """Load a hub id or a folder.

    `context` bounds a sequence's length and the cache, in tokens. `step_tokens` is the most that
    one step computes, and so the size of a prompt's chunks.
    """
    return Loader(model, weights, device, context, threads, step_tokens).load()


class Loader:
    """The cheap half of loading, which finds whatever can be refused before weights are fetched."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        weights: str = "auto",
        device: str = "auto",
        context: int | None = None,
        threads: int | None = None,
        step_tokens: int = STEP_TOKENS,
    ) -> None:
        context = None if context is None else _count("context", context, sys.maxsize)
        threads = None if threads is None else _count("threads", threads, 1024)
        step_tokens = _count("step_tokens", step_tokens, 8192)
        self._weights, self._step_tokens = formats.resolve(weights, device), step_tokens
        self._threads = threads or hardware.usable_cores()
        self._source = source = locate(model)
        self._config = config = read_config(source)
        spare = formats.require_memory(config, self._weights, source.name)
        dtype = formats.FLOAT_TYPES.get(self._weights)
        self._form = None if dtype else libraries.chosen_form()
        context, self._pages = plan_cache(config, dtype, context, spare)

        source.fetch(TOKENIZER_FILES)
        self._defaults = Sampling.from_checkpoint(source.folder)
        tokenizer = Tokenizer.from_folder(source.folder)
        self.prompts = Prompts(config, context, tokenizer, not source.has("config.json"))
        self._eos_ids = _end_of_text_ids(source.folder, tokenizer)

    def load(self) -> "LLM":
        checkpoint = Checkpoint(self._source, self._config)
        with ThreadPoolExecutor(1) as background:
            # A first run compiles the kernels while it packs the weights.
            compiled = background.submit(libraries.kernels if self._form else lambda: None)
            model = read_model(checkpoint, self._config, self._weights)
            compiled.result()
        runner = Runner(model, self._pages, self._step_tokens, self._threads)
        threads = f"{self._threads} thread{'s' * (self._threads > 1)}"
        console.note(
            f"{self._source.name}: {self._weights} on cpu "
            f"({self._form.name if self._form else 'torch'}, {threads}), "
            f"context {self.prompts.context:,}"
        )
        return LLM(Engine(runner), self.prompts, self._defaults, self._eos_ids)


def _count(name: str, value: object, most: int) -> int:
    if not isinstance(value, Integral) or not 1 <= int(value) <= most:
        limit = f"from 1 to {most:,}" if most < sys.maxsize else "of 1 or more"
        raise MoekitError(f"{name} is {value!r}. Give a whole number {limit}.")
    return int(value)


def _end_of_text_ids(folder: Path, tokenizer: Tokenizer | None) -> set[int]:
    """Every id that any of the checkpoint's files gives."""
    ids = [tokenizer.eos_id] if tokenizer else []
    for file in (GENERATION_CONFIG, "config.json"):
        given = read_json(folder / file).get("eos_token_id")
        ids += given if isinstance(given, list) else [given]
    return {token for token in ids if isinstance(token, int)}


class LLM:
    """A loaded model. Any number of threads may call it, and their requests share its steps."""

    def __init__(
        self, engine: Engine, prompts: Prompts, defaults: Sampling, eos_ids: Collection[int]
    ) -> None:
        self.engine, self.prompts, self.defaults, self.eos_ids = engine, prompts, defaults, eos_ids
        self.config, self.context, self.tokenizer = (
            prompts.config,
            prompts.context,
            prompts.tokenizer,
        )

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Continue text or token ids. A list of prompts runs as one batch, and gives a list."""
        many = is_batch(prompt)
        prompts = [self.prompts.raw(each) for each in (prompt if many else [prompt])]
        results = self._complete(prompts, options, starts_text=False)
        return results if many else results[0]

    @overload
    def chat(self, messages: Sequence[Message], **options: Any) -> Completion: ...
    @overload
    def chat(self, messages: Sequence[Sequence[Message]], **options: Any) -> list[Completion]: ...
    def chat(self, messages: Any, **options: Any) -> Completion | list[Completion]:
        """The assistant's next message. A list of conversations gives a list."""
        many = is_batch(messages) and len(messages) > 0
        prompts = [self.prompts.conversation(each) for each in (messages if many else [messages])]
        results = self._complete(prompts, options, starts_text=True)
        return results if many else results[0]

    def stream(self, prompt: Prompt | Sequence[Message], **options: Any) -> Stream:
        """Pieces of text, which join to what `generate` or `chat` would give."""
        self.prompts.require_tokenizer()
        is_chat = is_conversation(prompt)
        ids = self.prompts.conversation(prompt) if is_chat else self.prompts.raw(prompt)
        generation = self._generation(ids, self.defaults.updated(**options), is_chat)
        stream = Stream(generation)
        self.engine.submit([generation])
        return stream

    def logits(self, token_ids: Prompt) -> torch.Tensor:
        """Float32 `[tokens, vocabulary]`. Row `i` predicts the token after the `i`-th."""
        scoring = Scoring(self.prompts.raw(token_ids), self.config.vocab_size)
        self._run([scoring])
        return torch.from_numpy(scoring.logits)

    def _generation(self, prompt: list[int], options: Sampling, starts_text: bool) -> Generation:
        if options.stop:
            self.prompts.require_tokenizer()
        return Generation(prompt, options, self.context, self.eos_ids, self.tokenizer, starts_text)

    def _complete(
        self, prompts: list[list[int]], options: dict[str, Any], starts_text: bool
    ) -> list[Completion]:
        sampling = self.defaults.updated(**options)
        generations = [self._generation(prompt, sampling, starts_text) for prompt in prompts]
        self._run(generations)
        return [generation.result() for generation in generations]

    def _run(self, requests: Sequence[Awaited]) -> None:
        try:
            self.engine.submit(requests)
            for request in requests:
                request.wait()
        finally:
            for request in requests:
                request.cancelled = True
