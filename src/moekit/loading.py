"""From a model's name to an `LLM`, or to the plain module."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NoReturn

from moekit import DEFAULT_MODEL, console
from moekit.checkpoint import formats
from moekit.checkpoint.families import read_config
from moekit.checkpoint.load import quantisation, read_model
from moekit.checkpoint.locate import locate
from moekit.checkpoint.peft import open_checkpoint, read_adapter
from moekit.checkpoint.source import Name
from moekit.engine.building import build
from moekit.engine.engine import Engine, runner_for
from moekit.engine.placement import place
from moekit.engine.runner import Runner
from moekit.engine.sampling import Sampling
from moekit.engine.wishes import Wishes
from moekit.errors import MoekitError
from moekit.llm import LLM
from moekit.model.transformer import Transformer
from moekit.ops.cpu import libraries
from moekit.parallel.crew import Crew
from moekit.parallel.inference import connect, share_of
from moekit.parallel.ranks import Ranks
from moekit.prompts import Prompts
from moekit.text.tokenizer import end_of_text_ids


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
) -> LLM:
    """Load a hub id, a GGUF file or a folder. `adapter` puts an adapter on another than its base.

    `context` bounds a sequence's length and the cache, in tokens. `step_tokens` is the most that
    one step computes, and so the size of a prompt's chunks. `memory`, such as "12GB", bounds the
    weights and the cache; experts that do not fit are paged in. The last two spread the
    model over several devices.
    """
    parallel = expert_parallel, tensor_parallel
    wishes = Wishes(weights, device, context, threads, step_tokens, memory, *parallel)
    lead_or_follow(wishes)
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
        self._names = model, adapter
        self.defaults = Sampling.from_checkpoint(source.folder, source.name)
        tokenizer = source.tokenizer()
        eos_ids = end_of_text_ids(source.folder, tokenizer)
        self.prompts = Prompts(config, placement.context, tokenizer, eos_ids, source.is_mistrals)

    def load(self) -> LLM:
        placement, wishes = self.placement, self.placement.wishes
        if wishes.ranks == 1:
            runner = self._runner()
        else:
            agreed = replace(wishes, weights=placement.weights, context=placement.context)
            crew = Crew.lead(wishes.ranks, wishes.device)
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


def lead_or_follow(wishes: Wishes) -> None:
    """Under torchrun, only the first rank of an inference job returns."""
    if wishes.ranks > 1 and not Ranks.from_environment().is_leader:
        follow(wishes.device)


def follow(device: str) -> NoReturn:
    """Serve as one of the later ranks of an inference job, and exit when the first does."""
    try:
        Crew.joined(device).follow(Loader.following)
    except MoekitError as error:
        sys.exit(f"error: {error}")
    sys.exit(0)
