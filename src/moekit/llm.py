"""`load`, and the object that it returns."""

import os
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, overload

import torch

from moekit import DEFAULT_MODEL, console
from moekit.checkpoint import formats
from moekit.checkpoint.families import read_config
from moekit.checkpoint.load import read_model
from moekit.checkpoint.source import locate
from moekit.checkpoint.tensors import Checkpoint
from moekit.checkpoint.upload import upload_model
from moekit.completion import Awaited, Completion, Generation, Scoring, Stream
from moekit.engine.engine import Engine
from moekit.engine.placement import Wishes, place
from moekit.engine.sampling import GENERATION_CONFIG, Sampling
from moekit.errors import MoekitError
from moekit.files import read_json
from moekit.model.transformer import Transformer
from moekit.ops.cpu import libraries
from moekit.prompts import Prompt, Prompts, is_batch, is_conversation
from moekit.text.chat import Message
from moekit.text.tokenizer import Tokenizer
from moekit.text.tokenizer_files import TOKENIZER_FILES


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    weights: str = "auto",
    device: str = "auto",
    *,
    context: int | None = None,
    threads: int | None = None,
    step_tokens: int | None = None,
) -> "LLM":
    """Load a hub id or a folder.

    `context` bounds a sequence's length and the cache, in tokens. `step_tokens` is the most that
    one step computes, and so the size of a prompt's chunks.
    """
    return Loader(model, Wishes(weights, device, context, threads, step_tokens)).load()


def load_model(
    model: str | os.PathLike[str] = DEFAULT_MODEL, weights: str = "auto", device: str = "auto"
) -> Transformer:
    """The plain `nn.Module`, to hook or differentiate. `auto` is `f32`, on the CPU."""
    wishes = Wishes("f32" if weights == "auto" else weights, "cpu" if device == "auto" else device)
    if wishes.weights not in formats.FLOAT_TYPES:
        raise MoekitError(f"load_model gives f32 or bf16 weights. For {weights}, use moekit.load.")
    source = locate(model)
    config = read_config(source)
    placement = place(config, wishes)
    placement.require_room(source.name)
    with placement.explaining_memory():
        home = placement.gpu.device if placement.gpu else None
        return read_model(Checkpoint(source, config), config, wishes.weights, home)


class Loader:
    """The cheap half of loading, which finds whatever can be refused before weights are fetched."""

    def __init__(self, model: str | os.PathLike[str], wishes: Wishes) -> None:
        self._source = source = locate(model)
        self._config = config = read_config(source)
        self.placement = placement = place(config, wishes)
        placement.require_room(source.name)
        self._form = libraries.chosen_form() if placement.uses_cpu_kernels else None

        source.fetch(TOKENIZER_FILES)
        self._defaults = Sampling.from_checkpoint(source.folder)
        tokenizer = Tokenizer.from_folder(source.folder)
        self.prompts = Prompts(config, placement.context, tokenizer, not source.has("config.json"))
        self._eos_ids = _end_of_text_ids(source.folder, tokenizer)

    def load(self) -> "LLM":
        checkpoint, placement = Checkpoint(self._source, self._config), self.placement
        with placement.explaining_memory(), ThreadPoolExecutor(1) as background:
            # A first run compiles the kernels while it packs the weights.
            compiled = background.submit(libraries.kernels if self._form else lambda: None)
            if gpu := placement.gpu:
                model = upload_model(checkpoint, self._config, placement.weights, gpu.device)
            else:
                model = read_model(checkpoint, self._config, placement.weights)
            compiled.result()
            engine = Engine.around(model, placement)
        console.note(f"{self._source.name}: {placement}")
        return LLM(engine, self.prompts, self._defaults, self._eos_ids)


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
