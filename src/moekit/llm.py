"""The Python API for inference: `load`, the `LLM` that it returns, and `load_model`.

Code that serves a model to others needs only this module, and the plain data types in
`engine.sampling` and `engine.outputs`.
"""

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
from moekit.engine.async_stream import AsyncStream, EngineError
from moekit.engine.engine import Engine, build_runner
from moekit.engine.inputs import (
    CHAT_OPTIONS,
    InputProcessor,
    PreparedRequest,
    Prompt,
    is_batch,
    is_conversation,
    prepare_request,
)
from moekit.engine.memory import plan_memory
from moekit.engine.outputs import Completion, LLMStats
from moekit.engine.request import GenerationRequest, LogitsRequest, Stream, WaitableRequest
from moekit.engine.routing import ExpertLoadCounter
from moekit.engine.runners.base import ModelRunner
from moekit.engine.runners.distributed import WorkerGroup
from moekit.engine.sampling import SamplingParams
from moekit.engine.scheduler import RequestOwner
from moekit.errors import MoekitError
from moekit.model.transformer import Transformer
from moekit.text.messages import Message
from moekit.text.tokenizer import load_eos_ids

__all__ = [
    "CHAT_OPTIONS",
    "LLM",
    "AsyncStream",
    "EngineError",
    "LLMLoader",
    "PreparedRequest",
    "load",
    "load_model",
    "run_worker",
    "run_worker_unless_driver",
]

logger = logging.getLogger(__name__)

RequestT = TypeVar("RequestT", bound=WaitableRequest)


class LLM:
    """A loaded model. Any number of threads may call it, and their requests are batched."""

    def __init__(
        self,
        engine: Engine,
        input_processor: InputProcessor,
        default_sampling_params: SamplingParams,
        model: Transformer,
        source: CheckpointSource | None = None,
        eviction_policies: Sequence[EvictionPolicy] = (),
    ) -> None:
        self.engine = engine
        self.input_processor = input_processor
        self.default_sampling_params = default_sampling_params
        self.model = model
        self.config = input_processor.config
        self.max_model_len = input_processor.max_model_len
        self.tokenizer = input_processor.tokenizer
        self.eos_ids = input_processor.eos_ids
        self._source = source
        self._eviction_policies = eviction_policies
        self._expert_load: ExpertLoadCounter | None = None

    @overload
    def generate(self, prompt: Prompt, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Completion]: ...
    def generate(self, prompt: Any, **options: Any) -> Completion | list[Completion]:
        """Continue text or token ids. A list of prompts runs as one batch and returns a list."""
        if is_batch(prompt):
            return self._complete(prompt, options, is_chat=False)
        return self._complete([prompt], options, is_chat=False)[0]

    @overload
    def chat(self, messages: Sequence[Message], **options: Any) -> Completion: ...
    @overload
    def chat(self, messages: Sequence[Sequence[Message]], **options: Any) -> list[Completion]: ...
    def chat(self, messages: Any, **options: Any) -> Completion | list[Completion]:
        """Generate the assistant's next message. A list of conversations returns a list."""
        if is_batch(messages) and len(messages) > 0:
            return self._complete(messages, options, is_chat=True)
        return self._complete([messages], options, is_chat=True)[0]

    def stream(self, prompt: Prompt | Sequence[Message], **options: Any) -> Stream:
        """Stream pieces of text, which join to what `generate` or `chat` would return."""
        self.input_processor.require_tokenizer()
        request = GenerationRequest(self.prepare_request(prompt, is_conversation(prompt), options))
        stream = Stream(request)
        self.engine.submit([request])
        return stream

    def logits(self, token_ids: Prompt) -> torch.Tensor:
        """Return float32 logits, `[num_tokens, vocab_size]`. Row `i` predicts token `i + 1`."""
        prompt_token_ids = self.input_processor.encode_prompt(token_ids)
        request = LogitsRequest(prompt_token_ids, self.config.vocab_size)
        self._run_to_end([request])
        return torch.from_numpy(request.logits)

    def prepare_request(
        self, prompt: Any, is_chat: bool, options: Mapping[str, Any]
    ) -> PreparedRequest:
        """Tokenize a prompt or conversation, validate its options and compile its grammar."""
        return prepare_request(
            self.input_processor, self.default_sampling_params, prompt, is_chat, options
        )

    def submit(
        self,
        requests: Sequence[PreparedRequest],
        *,
        stream: bool = True,
        client: int = 0,
        cache_salt: str = "",
        use_prefix_cache: bool = True,
    ) -> AsyncStream:
        """Run prepared requests under asyncio, isolated from those of other clients.

            async with llm.submit(requests) as outputs:
                async for events in outputs:
                    ...

        The requests start when the block is entered, and are cancelled when it is left. This call
        only builds their state. That takes time in proportion to the prompts' length, so it may be
        made on another thread. With `stream=False`, only the end of each request is reported.

        Clients take turns in the scheduler, and so do the calls of one client. The prefix cache is
        shared only within one `client` and `cache_salt`, and only in whole messages or pages.
        """
        owner = RequestOwner(client, request=object())
        salt = f"{client}:{cache_salt}".encode()
        generations = [GenerationRequest(prepared) for prepared in requests]
        for generation in generations:
            generation.streaming = stream
            generation.isolate(owner, salt, use_prefix_cache)
        return AsyncStream(self.engine, generations)

    def run_requests(
        self, requests: Iterable[RequestT], max_concurrency: int
    ) -> Iterator[RequestT]:
        """Run requests, at most `max_concurrency` at a time, and yield them finished, in order."""
        running: deque[RequestT] = deque()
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

    def token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that a token stands for, which may be only part of a character."""
        return self.input_processor.require_tokenizer().token_bytes(token_id)

    def limit_step_latency(self) -> None:
        """Keep later steps short enough that a request which arrives can start soon."""
        self.engine.limit_step_latency()

    def track_expert_load(self) -> None:
        """Start counting the tokens that are routed to each expert."""
        self._expert_load = self.engine.track_expert_load()

    def get_expert_load(self) -> dict[int, list[int]]:
        """Map each MoE layer to its experts' token counts since `track_expert_load`, if called."""
        load = self._expert_load
        if load is None:
            return {}
        return dict(zip(load.moe_layer_ids, load.counts().tolist(), strict=True))

    def get_stats(self) -> LLMStats:
        """Take a snapshot of the engine's load and health, without waiting for the current step."""
        engine = self.engine
        scheduler = engine.scheduler
        cache = scheduler.prefix_cache
        return LLMStats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_used_pages=cache.num_pages - cache.num_available_pages,
            num_cached_pages=cache.num_evictable_pages,
            num_free_pages=cache.num_available_pages - cache.num_evictable_pages,
            num_steps=engine.stats.num_steps,
            num_preemptions=scheduler.num_preemptions,
            num_draft_tokens=engine.stats.num_draft_tokens,
            num_accepted_tokens=engine.stats.num_accepted_tokens,
            failure="A rank is lost" if engine.runner.is_lost else engine.last_error_type,
        )

    @property
    def model_info(self) -> dict[str, str | None]:
        """The model, revision, adapter and weight format, for a saved result to record."""
        source = self._source
        revision = source.name_and_revision[1] if source else None
        return {
            "model": source.name.removesuffix(f"@{revision}") if source else None,
            "revision": revision,
            "adapter": source.adapter.name if source and source.adapter else None,
            "weights": self.engine.runner.memory_plan.format_label,
        }

    @property
    def paging(self) -> dict[str, int]:
        """The expert cache's hits and misses so far. Both are 0 unless experts are offloaded."""
        return {
            "hits": sum(policy.hits for policy in self._eviction_policies),
            "misses": sum(policy.misses for policy in self._eviction_policies),
        }

    def _complete(
        self, prompts: Iterable[Any], options: Mapping[str, Any], is_chat: bool
    ) -> list[Completion]:
        prepared = [self.prepare_request(prompt, is_chat, options) for prompt in prompts]
        requests = [GenerationRequest(each) for each in prepared]
        self._run_to_end(requests)
        return [request.result() for request in requests]

    def _run_to_end(self, requests: Sequence[WaitableRequest]) -> None:
        try:
            self.engine.submit(requests)
            for request in requests:
                request.wait()
        finally:
            for request in requests:
                request.cancelled = True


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
    """Load a model for inference from a hub id, a GGUF file or a folder.

    `adapter` applies a LoRA adapter to `model`, rather than to the base model that it names.
    `context` limits a sequence's length and the KV cache, in tokens. `step_tokens` is the most
    tokens that one step computes, and so the chunk size of chunked prefill. `memory`, such as
    "12GB", limits the weights and the KV cache together; experts that do not fit are offloaded.
    `expert_parallel` and `tensor_parallel` shard the model over several devices.
    """
    args = EngineArgs(
        weights, device, context, threads, step_tokens, memory, expert_parallel, tensor_parallel
    )
    run_worker_unless_driver(args)
    return LLMLoader(model, args, adapter).load()


def load_model(
    model: NameOrPath = DEFAULT_MODEL, weights: str = "auto", device: str = "auto"
) -> Transformer:
    """Load the plain `nn.Module`, for hooks or autograd. `auto` means `f32`, on the CPU."""
    args = EngineArgs(
        "f32" if weights == "auto" else weights, "cpu" if device == "auto" else device
    )
    if args.weights not in quant_config.FLOAT_DTYPES:
        raise MoekitError(f"load_model gives f32 or bf16 weights. For {weights}, use moekit.load.")
    source = resolve_source(model)
    config = read_config(source)
    plan = plan_memory(config, args)
    plan.check_fits(source.name)
    with plan.explain_oom():
        gpu_device = plan.gpu.device if plan.gpu else None
        adapter = read_adapter(source, config)
        read_tensor = open_checkpoint(source, config).read_tensor
        dtype = quant_config.FLOAT_DTYPES[args.weights]
        module = build_model(config, read_float_weights(read_tensor, config, dtype, gpu_device))
        if adapter:
            adapter.attach(module, gpu_device)
        return module


class LLMLoader:
    """Loads an `LLM` in two stages, so that bad input is refused before weights are fetched.

    The constructor is cheap: it reads the config, adapter and tokenizer, and plans the memory.
    `load` then fetches the weights and builds the engine.
    """

    # `_load_runner` sets these.
    _model: Transformer
    _eviction_policies: Sequence[EvictionPolicy]

    def __init__(
        self, model: NameOrPath, args: EngineArgs, adapter: NameOrPath | None = None
    ) -> None:
        self._model_name = model
        self._adapter_name = adapter
        self._source = source = resolve_source(model, adapter)
        self._config = config = read_config(source)

        rank = DistributedContext.from_environment().rank % args.world_size
        self._shard = ShardSpec.for_rank(rank, args.expert_parallel, args.tensor_parallel)
        shard_config = self._shard.shard_config(config)
        quantization = detect_quantization(source, config)
        self.memory_plan = plan = plan_memory(shard_config, args, quantization)
        plan.check_fits(source.name)
        plan.backend.check_hardware()

        self._adapter = read_adapter(source, config)
        self.default_sampling_params = SamplingParams.from_checkpoint(source.folder, source.name)
        tokenizer = source.load_tokenizer()
        eos_ids = load_eos_ids(source.folder, tokenizer)
        self.input_processor = InputProcessor(
            config, plan.max_model_len, tokenizer, eos_ids, source.is_mistral_format
        )

    def load(self) -> LLM:
        plan = self.memory_plan
        if plan.args.world_size == 1:
            runner = self._load_runner()
        else:
            # Every rank must use the driver's weight format, context length and number of pages.
            args = replace(plan.args, weights=plan.weight_format, context=plan.max_model_len)
            worker_arguments = (self._model_name, self._adapter_name, args, plan.num_pages)
            workers = WorkerGroup.init_driver(args.world_size, args.device)
            runner = workers.load_runner(worker_arguments, self._load_runner)
        with_adapter = f" with {self._source.adapter.name}" if self._source.adapter else ""
        logger.info(f"{self._source.name}{with_adapter}: {plan}")
        return LLM(
            Engine(runner),
            self.input_processor,
            self.default_sampling_params,
            self._model,
            self._source,
            self._eviction_policies,
        )

    @classmethod
    def load_worker_runner(
        cls, model: NameOrPath, adapter: NameOrPath | None, args: EngineArgs, num_pages: int
    ) -> ModelRunner:
        """Load a worker rank's shard of the model, with the arguments that the driver sent."""
        loader = cls(model, args, adapter)
        loader.memory_plan = replace(loader.memory_plan, num_pages_override=num_pages)
        return loader._load_runner()

    def _load_runner(self) -> ModelRunner:
        config, shard, plan = self._config, self._shard, self.memory_plan
        checkpoint = shard.shard_checkpoint(open_checkpoint(self._source, config), config)
        with plan.explain_oom(), ThreadPoolExecutor(1) as background:
            # A first run compiles the kernels while it packs the weights.
            backend = plan.backend
            compilation = background.submit(backend.compile_kernels)
            self._eviction_policies = policies = plan.build_eviction_policies()
            weights = backend.load_weights(checkpoint, policies)
            self._model = model = build_model(backend.config, weights)
            if self._adapter:
                self._adapter.attach_frozen(
                    model,
                    lambda spec, lora: backend.prepare_lora(
                        spec, shard.shard_lora_weights(config, spec, lora)
                    ),
                )
            backend.finish_loading(model, policies)
            if plan.args.world_size > 1:
                parallelize_model(model, config, shard, backend.device)
            compilation.result()
            return build_runner(model, plan)


def run_worker_unless_driver(args: EngineArgs) -> None:
    """Under torchrun, return on the driver rank only. The other ranks run as its workers."""
    if args.world_size > 1 and not DistributedContext.from_environment().is_main:
        run_worker(args.device)


def run_worker(device: str) -> NoReturn:
    """Run as a worker rank of distributed inference, and exit when the driver does."""
    try:
        WorkerGroup.init_worker(device).run_worker_loop(LLMLoader.load_worker_runner)
    except MoekitError as error:
        sys.exit(f"error: {error}")
    sys.exit(0)
