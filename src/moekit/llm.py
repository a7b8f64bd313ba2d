"""`load`, and the object that it returns."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar, overload

import torch

from moekit import DEFAULT_MODEL, console
from moekit.checkpoint import formats
from moekit.checkpoint.families import read_config
from moekit.checkpoint.load import quantisation, read_model
from moekit.checkpoint.locate import locate
from moekit.checkpoint.peft import open_checkpoint, read_adapter
from moekit.checkpoint.source import Name, Source
from moekit.completion import Completion
from moekit.engine.building import build
from moekit.engine.engine import Engine, runner_for
from moekit.engine.placement import Wishes, gpu_for, place
from moekit.engine.runner import Runner
from moekit.engine.sampling import Sampling
from moekit.errors import MoekitError
from moekit.generation import Awaited, Generation, Scoring, Stream
from moekit.model.transformer import Transformer
from moekit.ops.cpu import libraries
from moekit.order import Order, prepare
from moekit.parallel.crew import Crew
from moekit.parallel.inference import connect, share_of
from moekit.parallel.ranks import Ranks
from moekit.prompts import Prompt, Prompts, is_batch, is_conversation
from moekit.text.messages import Message
from moekit.text.tokenizer import Tokenizer, end_of_text_ids
from moekit.weights.residency import Residency

R = TypeVar("R", bound=Awaited)


def load(
    model: Name = DEFAULT_MODEL,
    weights: str = "auto",
    device: str = "auto",
    *,
    adapter: Name | None = None,
    context: int | None = None,
    threads: int | None = None,
    step_tokens: int | None = None,
    memory: int | str | None = None,
    expert_parallel: int = 1,
    tensor_parallel: int = 1,
) -> "LLM":
    """Load a hub id, a GGUF file or a folder. `adapter` puts an adapter on another than its base.

    `context` bounds a sequence's length and the cache, in tokens. `step_tokens` is the most that
    one step computes, and so the size of a prompt's chunks. `memory`, such as "12GB", bounds the
    weights and the cache; experts that do not fit are paged in. The last two spread the
    model over several devices.
    """
    parallel = expert_parallel, tensor_parallel
    wishes = Wishes(weights, device, context, threads, step_tokens, memory, *parallel)
    if wishes.ranks > 1 and not Ranks.from_environment().is_leader:
        follow(device)
    return Loader(model, wishes, adapter).load()


def load_model(
    model: Name = DEFAULT_MODEL, weights: str = "auto", device: str = "auto"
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
        adapter = read_adapter(source, config)
        module = read_model(open_checkpoint(source, config), config, wishes.weights, home)
        if adapter:
            adapter.attach(module, home)
        return module


class Loader:
    """The cheap half of loading, which finds whatever can be refused before weights are fetched."""

    def __init__(self, model: Name, wishes: Wishes, adapter: Name | None = None) -> None:
        self._source = source = locate(model, adapter)
        self._config = config = read_config(source)
        self._share = share_of(wishes, Ranks.from_environment().index % wishes.ranks)
        own, quantised = self._share.config(config), quantisation(source, config)
        self.placement = placement = place(own, wishes, quantised)
        placement.require_room(source.name)
        on_cpu = placement.uses_cpu_kernels or placement.is_paged
        self._form = libraries.chosen_form() if on_cpu else None

        self._adapter = read_adapter(source, config)
        source.fetch_tokenizer()
        self.defaults = Sampling.from_checkpoint(source.folder)
        tokenizer = Tokenizer.from_folder(source.text_folder)
        eos_ids, is_mistrals = (
            end_of_text_ids(source.folder, tokenizer),
            not source.has("config.json"),
        )
        self.prompts = Prompts(config, placement.context, tokenizer, eos_ids, is_mistrals)
        self._names = model, adapter

    def load(self) -> "LLM":
        placement, wishes = self.placement, self.placement.wishes
        if wishes.ranks == 1:
            runner = self._runner()
        else:
            agreed = replace(wishes, weights=placement.weights, context=placement.context)
            crew = Crew.lead(wishes.ranks, placement.gpu is not None)
            runner = crew.load((*self._names, agreed, placement.pages), self._runner)
        adapted = f" with {self._source.adapter.name}" if self._source.adapter else ""
        console.note(f"{self._source.name}{adapted}: {placement}")
        return LLM(
            Engine(runner),
            self.prompts,
            self.defaults,
            self._model,
            self._source,
            self._residencies,
        )

    @classmethod
    def following(cls, model: Name, adapter: Name | None, wishes: Wishes, pages: int) -> Runner:
        loader = cls(model, wishes, adapter)
        loader.placement = replace(loader.placement, agreed_pages=pages)
        return loader._runner()

    def _runner(self) -> Runner:
        config, share, placement = self._config, self._share, self.placement
        checkpoint = share.checkpoint(open_checkpoint(self._source, config), config)
        with placement.explaining_memory(), ThreadPoolExecutor(1) as background:
            # A first run compiles the kernels while it packs the weights.
            compiled = background.submit(libraries.kernels if self._form else lambda: None)
            cut = partial(share.factors, config)
            self._model, self._residencies = build(checkpoint, placement, self._adapter, cut)
            if placement.wishes.ranks > 1:
                connect(self._model, config, share, placement.device)
            compiled.result()
            return runner_for(self._model, placement)


def follow(device: str) -> NoReturn:
    """Serve as one of the later ranks of an inference job, and exit when the first does."""
    try:
        on_gpus = gpu_for(Wishes(device=device))[0] is not None
        Crew(Ranks.from_environment(), on_gpus).follow(Loader.following)
    except MoekitError as error:
        sys.exit(f"error: {error}")
    sys.exit(0)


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
        return {
            "model": source.name if source else None,
            "revision": source.identity[1] if source else None,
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
