"""The object that `load` returns."""

import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NoReturn, TypeVar, overload

import torch

from moekit import DEFAULT_MODEL
from moekit.backends.offload.policy import EvictionPolicy
from moekit.checkpoint import quant_config
from moekit.checkpoint.load import build_model, detect_quantization, read_float_weights
from moekit.checkpoint.model_config import read_config
from moekit.checkpoint.peft import open_checkpoint, read_adapter
from moekit.checkpoint.resolve import resolve_source
from moekit.checkpoint.source import CheckpointSource, NameOrPath
from moekit.distributed.group import DistributedContext
from moekit.distributed.sharding import ShardSpec, parallelize_model
from moekit.engine.args import EngineArgs
from moekit.engine.engine import Engine, build_runner
from moekit.engine.inputs import (
    InputProcessor,
    PreparedRequest,
    Prompt,
    is_batch,
    is_conversation,
    prepare_request,
)
from moekit.engine.memory import plan_memory
from moekit.engine.outputs import Completion
from moekit.engine.request import GenerationRequest, LogitsRequest, Stream, WaitableRequest
from moekit.engine.runners.base import ModelRunner
from moekit.engine.runners.distributed import WorkerGroup
from moekit.engine.sampling import SamplingParams
from moekit.errors import MoekitError
from moekit.model.transformer import Transformer
from moekit.text.messages import Message
from moekit.text.tokenizer import load_eos_ids

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=WaitableRequest)


class LLM:
    """A loaded model. Any number of threads may call it, and their requests share its steps."""

    def __init__(
        self,
        engine: Engine,
        input_processor: InputProcessor,
        default_sampling_params: SamplingParams,
        model: Transformer,
        source: CheckpointSource | None = None,
        residencies: Sequence[EvictionPolicy] = (),
    ) -> None:
        self.engine, self.input_processor, self.default_sampling_params = (
            engine,
            input_processor,
            default_sampling_params,
        )
        self.model, self._source, self._residencies = model, source, residencies
        self.config, self.max_model_len = input_processor.config, input_processor.max_model_len
        self.tokenizer, self.eos_ids = input_processor.tokenizer, input_processor.eos_ids

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Continue text or token ids. A list of prompts runs as one batch, and gives a list."""
        many = is_batch(prompt)
        results = self._complete(
            [self.prepare_request(p, False, options) for p in (prompt if many else [prompt])]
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
            [self.prepare_request(m, True, options) for m in (messages if many else [messages])]
        )
        return results if many else results[0]

    def stream(self, prompt: Prompt | Sequence[Message], **options: Any) -> Stream:
        """Pieces of text, which join to what `generate` or `chat` would give."""
        self.input_processor.require_tokenizer()
        generation = GenerationRequest(
            self.prepare_request(prompt, is_conversation(prompt), options)
        )
        stream = Stream(generation)
        self.engine.submit([generation])
        return stream

    def logits(self, token_ids: Prompt) -> torch.Tensor:
        """Float32 `[tokens, vocabulary]`. Row `i` predicts the token after the `i`-th."""
        scoring = LogitsRequest(
            self.input_processor.encode_prompt(token_ids), self.config.vocab_size
        )
        self._run([scoring])
        return torch.from_numpy(scoring.logits)

    def prepare_request(
        self, prompt: Any, is_chat: bool, options: Mapping[str, Any]
    ) -> PreparedRequest:
        """Everything about a request that can be checked or compiled before it runs."""
        return prepare_request(
            self.input_processor, self.default_sampling_params, prompt, is_chat, options
        )

    @property
    def model_info(self) -> dict[str, str | None]:
        """What a result should say of the model."""
        source, weights = self._source, self.engine.runner.memory_plan.format_label
        revision = source.name_and_revision[1] if source else None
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

    def run_requests(self, requests: Iterable[R], max_concurrency: int) -> Iterator[R]:
        """Run any number of requests, with only so many in the engine, and yield each when done."""
        running: deque[R] = deque()
        try:
            for request in requests:
                running.append(request)
                self.engine.submit([request])
                if len(running) >= max_concurrency:
                    running[0].wait()
                    yield running.popleft()
            while running:
                running[0].wait()
                yield running.popleft()
        finally:
            for request in running:
                request.cancelled = True

    def _complete(self, orders: list[PreparedRequest]) -> list[Completion]:
        generations = [GenerationRequest(order) for order in orders]
        self._run(generations)
        return [generation.result() for generation in generations]

    def _run(self, requests: Sequence[WaitableRequest]) -> None:
        try:
            self.engine.submit(requests)
            for request in requests:
                request.wait()
        finally:
            for request in requests:
                request.cancelled = True


# From a model's name to an `LLM`, or to the plain module.


def load(
    model: NameOrPath = DEFAULT_MODEL,
    weights: str = "auto",
    device: str = "auto",
    *,
    adapter: NameOrPath | None = None,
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
    wishes = EngineArgs(weights, device, context, threads, step_tokens, memory, *parallel)
    run_worker_unless_driver(wishes)
    return LLMLoader(model, wishes, adapter).load()


def load_model(
    model: NameOrPath = DEFAULT_MODEL, weights: str = "auto", device: str = "auto"
) -> Transformer:
    """The plain `nn.Module`, to hook or differentiate. `auto` is `f32`, on the CPU."""
    wishes = EngineArgs(
        "f32" if weights == "auto" else weights, "cpu" if device == "auto" else device
    )
    if wishes.weights not in quant_config.FLOAT_DTYPES:
        raise MoekitError(f"load_model gives f32 or bf16 weights. For {weights}, use moekit.load.")
    source = resolve_source(model)
    config = read_config(source)
    placement = plan_memory(config, wishes)
    placement.check_fits(source.name)
    with placement.explain_oom():
        home = placement.gpu.device if placement.gpu else None
        adapter = read_adapter(source, config)
        read, dtype = (
            open_checkpoint(source, config).read_tensor,
            quant_config.FLOAT_DTYPES[wishes.weights],
        )
        module = build_model(config, read_float_weights(read, config, dtype, home))
        if adapter:
            adapter.attach(module, home)
        return module


class LLMLoader:
    """The cheap half of loading, which finds whatever can be refused before weights are fetched."""

    def __init__(
        self, model: NameOrPath, wishes: EngineArgs, adapter: NameOrPath | None = None
    ) -> None:
        self._source = source = resolve_source(model, adapter)
        self._config = config = read_config(source)
        rank = DistributedContext.from_environment().rank % wishes.world_size
        self._share = ShardSpec.for_rank(rank, wishes.expert_parallel, wishes.tensor_parallel)
        own, quantised = self._share.shard_config(config), detect_quantization(source, config)
        self.memory_plan = placement = plan_memory(own, wishes, quantised)
        placement.check_fits(source.name)
        placement.backend.check_hardware()

        self._adapter = read_adapter(source, config)
        self._names = model, adapter
        self.default_sampling_params = SamplingParams.from_checkpoint(source.folder, source.name)
        tokenizer = source.load_tokenizer()
        eos_ids = load_eos_ids(source.folder, tokenizer)
        self.input_processor = InputProcessor(
            config, placement.max_model_len, tokenizer, eos_ids, source.is_mistral_format
        )

    def load(self) -> LLM:
        placement, wishes = self.memory_plan, self.memory_plan.args
        if wishes.world_size == 1:
            runner = self._runner()
        else:
            agreed = replace(
                wishes, weights=placement.weight_format, context=placement.max_model_len
            )
            crew = WorkerGroup.init_driver(wishes.world_size, wishes.device)
            runner = crew.load_runner((*self._names, agreed, placement.num_pages), self._runner)
        adapted = f" with {self._source.adapter.name}" if self._source.adapter else ""
        logger.info(f"{self._source.name}{adapted}: {placement}")
        return LLM(
            Engine(runner),
            self.input_processor,
            self.default_sampling_params,
            self._model,
            self._source,
            self._residencies,
        )

    @classmethod
    def load_worker_runner(
        cls, model: NameOrPath, adapter: NameOrPath | None, wishes: EngineArgs, pages: int
    ) -> ModelRunner:
        loader = cls(model, wishes, adapter)
        loader.memory_plan = replace(loader.memory_plan, num_pages_override=pages)
        return loader._runner()

    def _runner(self) -> ModelRunner:
        config, share, placement = self._config, self._share, self.memory_plan
        checkpoint = share.shard_checkpoint(open_checkpoint(self._source, config), config)
        with placement.explain_oom(), ThreadPoolExecutor(1) as background:
            # A first run compiles the kernels while it packs the weights.
            backend = placement.backend
            compiled = background.submit(backend.compile_kernels)
            self._residencies = placement.build_eviction_policies()
            weights = backend.load_weights(checkpoint, self._residencies)
            self._model = build_model(backend.config, weights)
            if self._adapter:
                self._adapter.attach_frozen(
                    self._model,
                    lambda spec, lora: backend.prepare_lora(
                        spec, share.shard_lora_weights(config, spec, lora)
                    ),
                )
            backend.finish_loading(self._model, self._residencies)
            if placement.args.world_size > 1:
                parallelize_model(self._model, config, share, backend.device)
            compiled.result()
            return build_runner(self._model, placement)


def run_worker_unless_driver(wishes: EngineArgs) -> None:
    """Under torchrun, only the first rank of an inference job returns."""
    if wishes.world_size > 1 and not DistributedContext.from_environment().is_main:
        run_worker(wishes.device)


def run_worker(device: str) -> NoReturn:
    """Serve as one of the later ranks of an inference job, and exit when the first does."""
    try:
        WorkerGroup.init_worker(device).run_worker_loop(LLMLoader.load_worker_runner)
    except MoekitError as error:
        sys.exit(f"error: {error}")
    sys.exit(0)
