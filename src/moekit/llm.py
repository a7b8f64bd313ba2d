"""The object that `load` returns."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch

from moekit.checkpoint.source import Source
from moekit.completion import Completion
from moekit.engine.engine import Engine
from moekit.engine.sampling import Sampling
from moekit.generation import Awaited, Generation, Scoring, Stream
from moekit.model.transformer import Transformer
from moekit.order import Order, prepare
from moekit.prompts import Prompt, Prompts, is_batch, is_conversation
from moekit.text.messages import Message
from moekit.weights.residency import Residency

R = TypeVar("R", bound=Awaited)


class LLM:
    """A loaded model. Any number of threads may call it, and their requests share its steps."""

    def __init__(
        self,
        engine: Engine,
        prompts: Prompts,
        defaults: Sampling,
        model: Transformer,
        source: Source | None = None,
        residencies: Sequence[Residency] = (),
    ) -> None:
        self.engine, self.prompts, self.defaults = engine, prompts, defaults
        self.model, self._source, self._residencies = model, source, residencies
        self.config, self.context = prompts.config, prompts.context
        self.tokenizer, self.eos_ids = prompts.tokenizer, prompts.eos_ids

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Continue text or token ids. A list of prompts runs as one batch, and gives a list."""
        many = is_batch(prompt)
        results = self._complete(
            [self.prepare(p, False, options) for p in (prompt if many else [prompt])]
        )
        return results if many else results[0]

    @overload
    def chat(self, messages: Sequence[Message], **options: Any) -> Completion: ...
    @overload
    def chat(self, messages: Sequence[Sequence[Message]], **options: Any) -> list[Completion]: ...
    def chat(self, messages: Any, **options: Any) -> Completion | list[Completion]:
        """The assistant's next message. A list of conversations gives a list."""
        many = is_batch(messages) and len(messages) > 0
        results = self._complete(
            [self.prepare(m, True, options) for m in (messages if many else [messages])]
        )
        return results if many else results[0]

    def stream(self, prompt: Prompt | Sequence[Message], **options: Any) -> Stream:
        """Pieces of text, which join to what `generate` or `chat` would give."""
        self.prompts.require_tokenizer()
        generation = Generation(self.prepare(prompt, is_conversation(prompt), options))
        stream = Stream(generation)
        self.engine.submit([generation])
        return stream

    def logits(self, token_ids: Prompt) -> torch.Tensor:
        """Float32 `[tokens, vocabulary]`. Row `i` predicts the token after the `i`-th."""
        scoring = Scoring(self.prompts.raw(token_ids), self.config.vocab_size)
        self._run([scoring])
        return torch.from_numpy(scoring.logits)

    def prepare(self, prompt: Any, is_chat: bool, options: Mapping[str, Any]) -> Order:
        """Everything about a request that can be checked or compiled before it runs."""
        return prepare(self.prompts, self.defaults, prompt, is_chat, options)

    @property
    def identity(self) -> dict[str, str | None]:
        """What a result should say of the model."""
        source, weights = self._source, self.engine.runner.placement.label
        revision = source.identity[1] if source else None
        return {
            "model": source.name.removesuffix(f"@{revision}") if source else None,
            "revision": revision,
            "adapter": source.adapter.name if source and source.adapter else None,
            "weights": weights,
        }

    @property
    def paging(self) -> dict[str, int]:
        """How often an expert that a step needed was in its slot so far, and how often not."""
        hits, misses = ([getattr(r, n) for r in self._residencies] for n in ("hits", "misses"))
        return {"hits": sum(hits), "misses": sum(misses)}

    def in_turn(self, requests: Iterable[R], at_once: int) -> Iterator[R]:
        """Run any number of requests, with only so many in the engine, and yield each when done."""
        running: deque[R] = deque()
        try:
            for request in requests:
                running.append(request)
                self.engine.submit([request])
                if len(running) >= at_once:
                    running[0].wait()
                    yield running.popleft()
            while running:
                running[0].wait()
                yield running.popleft()
        finally:
            for request in running:
                request.cancelled = True

    def _complete(self, orders: list[Order]) -> list[Completion]:
        generations = [Generation(order) for order in orders]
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
