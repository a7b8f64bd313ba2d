"""Requests: the interface that the engine drives, and the requests for logits and for generation.

The engine computes a request's tokens and hands it the resulting rows of logits. A request that
appends a token is scheduled again, and one that does not has finished.
"""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import islice
from queue import SimpleQueue

import numpy as np

from moekit.engine.inputs import PreparedRequest
from moekit.engine.outputs import (
    Completion,
    FinishReason,
    RequestStats,
    TokenDelta,
    TokenExperts,
    ToolCall,
)
from moekit.engine.runners.base import RunnerOutput
from moekit.engine.sampling import (
    Logprob,
    Sampler,
    SamplingMetadata,
    compute_logprobs,
    sample_token,
)
from moekit.engine.scheduler import RequestOwner, Sequence
from moekit.engine.speculative import DraftToken, NgramProposer
from moekit.text.detokenizer import Detokenizer
from moekit.text.parsers import OutputParser

RequestEvent = TokenDelta | BaseException | None
"""A request sends its token deltas, if it is streaming, and then either its error or `None`."""


class Request(Sequence, ABC):
    """A sequence whose outputs a caller waits for. The engine's thread calls its methods."""

    cancelled = False  # Any thread may set this, and the engine then drops the request.
    closed = False
    streaming = False  # The caller reads tokens as they are generated.
    needs_logits = True  # It needs them even if the runner has already sampled its token.
    needs_routing = False

    def __init__(
        self, token_ids: list[int], logits_start: int, routing_rule: np.ndarray | None = None
    ) -> None:
        # Routing changes the keys and values, so it is part of the prefix cache's key.
        cache_salt = b"" if routing_rule is None else routing_rule.tobytes()
        super().__init__(token_ids, logits_start, cache_salt=cache_salt)
        self.routing_rule = routing_rule

    def is_ready(self) -> bool:
        """Return whether it can take its next row of logits. If not, the batch runs without it."""
        return True

    def get_sampling_metadata(self, lookahead: int) -> SamplingMetadata | None:
        """Return how to sample the token `lookahead` places after the next, if that is known."""
        return None

    def propose_draft_tokens(self) -> Iterator[DraftToken]:
        """Guess the tokens that it will append, for speculative decoding."""
        return iter(())

    def on_chunk(self, output: RunnerOutput) -> None:
        """Observe a computed chunk, whether or not it has any rows of logits."""
        return

    @abstractmethod
    def on_output(self, output: RunnerOutput) -> None:
        """Take the requested rows, which end at position `num_computed_tokens - 1`."""

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Finish the request. The engine calls this once, after it has freed its pages."""


class WaitableRequest(Request):
    """A request whose events reach the caller through a queue, unless `notify` is replaced."""

    def __init__(
        self, token_ids: list[int], logits_start: int, routing_rule: np.ndarray | None = None
    ) -> None:
        super().__init__(token_ids, logits_start, routing_rule)
        self._events: SimpleQueue[RequestEvent] = SimpleQueue()
        self.notify: Callable[[RequestEvent], None] = self._events.put

    def close(self, error: BaseException | None) -> None:
        self.notify(error)

    def iter_deltas(self) -> Iterator[TokenDelta]:
        """Yield token deltas until the request ends, and then raise its error if it has one."""
        while isinstance(event := self._events.get(), TokenDelta):
            yield event
        self._events.put(event)  # Later readers must see the end too.
        if event is not None:
            raise event

    def wait(self) -> None:
        for _ in self.iter_deltas():
            pass


class LogitsRequest(WaitableRequest):
    """Collects the logits at every position of a prompt."""

    def __init__(self, token_ids: list[int], vocab_size: int) -> None:
        super().__init__(token_ids, logits_start=0)
        self.logits = np.empty((len(token_ids), vocab_size), np.float32)

    def on_output(self, output: RunnerOutput) -> None:
        end = self.num_computed_tokens
        self.logits[end - len(output.logits) : end] = output.logits


class GenerationRequest(WaitableRequest):
    """Generates a completion: it samples, detokenizes and parses one token after another.

    A token's experts are known only after its own forward pass. With `return_experts`, each delta
    is therefore held back for one step, and the last token takes an extra step.
    """

    def __init__(self, prepared: PreparedRequest) -> None:
        params = prepared.sampling_params
        processor = prepared.input_processor
        prompt = prepared.prompt_token_ids
        self.prepared = prepared
        self.needs_logits = params.logprobs is not None
        self.needs_routing = params.return_experts
        self._scores_prompt = params.echo and (self.needs_logits or self.needs_routing)
        logits_start = 0 if self._scores_prompt else len(prompt) - 1
        super().__init__(list(prompt), logits_start, prepared.routing_rule)

        self.deltas: list[TokenDelta] = []
        self.finish_reason: FinishReason = "cancelled"
        self.num_output_tokens = 0
        self.first_token_time = 0.0
        self.last_token_time = 0.0

        self._max_tokens = processor.max_model_len - len(prompt)
        if not self.needs_routing:
            self._max_tokens += 1  # The last token is never computed, so it needs no position.
        if params.max_tokens is not None:
            self._max_tokens = min(params.max_tokens, self._max_tokens)

        eos_ids = [i for i in processor.eos_ids if 0 <= i < processor.config.vocab_size]
        self._sampler = Sampler(params, prompt, eos_ids)
        self._proposer = NgramProposer()
        self._matcher = prepared.grammar.create_matcher() if prepared.grammar else None
        self._detokenizer = Detokenizer(prepared.strip_leading_space)
        self._parser = OutputParser(
            params.stop,
            prepared.reasoning_state,
            prepared.tool_call_start_tags,
            prepared.is_json,
            prepared.continue_final_message,
            prepared.input_processor.output_format,
        )
        self._pending_delta: TokenDelta | None = None  # It waits for its token's experts.
        self._finished = False
        self._has_tool_calls = False

    def isolate(self, owner: RequestOwner, cache_salt: bytes, use_prefix_cache: bool) -> None:
        """Prepare it to run among clients that must not starve or spy on one another.

        It then shares the prefix cache only with requests that have the same salt, and only in
        whole messages or pages.
        """
        self.owner = owner
        self.skip_prefix_cache = not use_prefix_cache
        self.cache_salt = hashlib.sha256(cache_salt).digest() + self.cache_salt
        self.delimiters = self.prepared.input_processor.eos_ids
        if self._matcher:
            self._matcher.client = owner.client

    def is_ready(self) -> bool:
        return self._matcher is None or self._matcher.is_ready()

    def get_sampling_metadata(self, lookahead: int) -> SamplingMetadata | None:
        if self._matcher or self._scores_prompt or lookahead >= self._num_tokens_left:
            return None
        if lookahead and self.prepared.sampling_params.has_penalties:
            return None  # The penalties depend on the tokens in between.
        return self._sampler.get_metadata(lookahead)

    def propose_draft_tokens(self) -> Iterator[DraftToken]:
        if self._num_tokens_left < 2 or not self.prepared.sampling_params.speculate:
            return iter(())
        return islice(self._proposer.propose(self.token_ids), self._num_tokens_left - 1)

    def on_output(self, output: RunnerOutput) -> None:
        num_rows = max(len(output.logits), len(output.token_ids))
        first_predicted = self.num_computed_tokens - num_rows + 1  # the position for row 0
        if self.prepared.sampling_params.echo and not (self.deltas or self._pending_delta):
            for position in range(first_predicted):
                self._echo_prompt_token(position, None)
        for row in range(num_rows):
            if self._pending_delta:
                experts = self._experts_by_layer(output.expert_ids[row])
                self._publish(self._pending_delta._replace(experts=experts))
            logits = output.logits[row] if len(output.logits) else None
            position = first_predicted + row
            if position < len(self.prepared.prompt_token_ids):
                self._echo_prompt_token(position, logits)
            elif self._num_tokens_left:
                token_id = output.token_ids[row] if output.token_ids else self._sample(logits)
                self._append_token(token_id, logits)
            elif not self._finished:
                self.finish_reason = "length"

    def close(self, error: BaseException | None) -> None:
        if self._matcher:
            self._matcher.close()
            self._matcher = None  # It is large, and the caller may keep this request for long.
        super().close(error)

    def result(self) -> Completion:
        """Wait for the request to end, and return its whole output."""
        self.wait()
        return self.to_completion()

    def to_completion(self) -> Completion:
        """Assemble the output of a request that has been closed."""
        deltas = self.deltas
        logprobs = [delta.logprob for delta in deltas if delta.logprob]
        experts = [delta.experts for delta in deltas if delta.experts]
        return Completion(
            text="".join(delta.text for delta in deltas),
            token_ids=[delta.token_id for delta in deltas],
            finish_reason=self.finish_reason,
            prompt_tokens=len(self.prepared.prompt_token_ids),
            cached_tokens=self.num_cached_tokens or 0,
            logprobs=logprobs if self.needs_logits else None,
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=ToolCall.from_deltas(call for delta in deltas for call in delta.calls),
            experts=experts if self.needs_routing else None,
        )

    def get_stats(self) -> RequestStats:
        return RequestStats(
            num_prompt_tokens=len(self.prepared.prompt_token_ids),
            num_cached_tokens=self.num_cached_tokens or 0,
            num_output_tokens=self.num_output_tokens,
            first_token_time=self.first_token_time,
            last_token_time=self.last_token_time,
        )

    @property
    def _num_tokens_left(self) -> int:
        return 0 if self._finished else self._max_tokens - self.num_output_tokens

    def _sample(self, logits: np.ndarray | None) -> int:
        assert logits is not None
        if self._matcher:
            logits = self._matcher.apply_mask(logits)
        return sample_token(logits, self._sampler.get_metadata())

    def _append_token(self, token_id: int, logits: np.ndarray | None) -> None:
        prepared = self.prepared
        params = prepared.sampling_params
        self._sampler.accept(token_id)
        self.num_output_tokens += 1
        self.last_token_time = time.perf_counter()
        self.first_token_time = self.first_token_time or self.last_token_time

        is_eos = token_id in prepared.input_processor.eos_ids
        # A grammar allows EOS only once it is complete and nothing after it, despite `ignore_eos`.
        ignores_eos = params.ignore_eos and self._matcher is None
        ignores_stop_tokens = prepared.is_json or self._has_tool_calls
        is_stop_token = token_id in params.stop_token_ids and not ignores_stop_tokens
        stops = is_stop_token or (is_eos and not ignores_eos)
        is_last = stops or not self._num_tokens_left
        is_hidden = is_eos or stops or token_id in prepared.skipped_token_ids

        text = self._detokenizer.push(b"" if is_hidden else self._token_bytes(token_id), is_last)
        check_stop = self.num_output_tokens > params.min_tokens
        parsed = self._parser.push(text, is_last, check_stop=check_stop)
        self.at_message_end = is_eos and stops
        self._has_tool_calls |= bool(parsed.tool_calls)

        if self._parser.stopped or stops:
            self._finished = True
            self.finish_reason = "tool_calls" if self._has_tool_calls else "stop"
        elif is_last:
            self._finished = True
            self.finish_reason = "length"
        elif self._matcher:
            self._matcher.accept_token(token_id)
        if self.needs_routing or not self._finished:
            self.token_ids.append(token_id)
        logprob = self._logprob(token_id, logits)
        self._emit(TokenDelta(token_id, parsed.reasoning, parsed.text, parsed.tool_calls, logprob))

    def _echo_prompt_token(self, position: int, logits: np.ndarray | None) -> None:
        prompt = self.prepared.prompt_token_ids
        tokenizer = self.prepared.input_processor.tokenizer
        token_id = prompt[position]
        is_added_bos = (
            position == 0
            and tokenizer is not None
            and tokenizer.add_bos_token
            and token_id == tokenizer.bos_id
        )
        is_last = position == len(prompt) - 1 and not self._max_tokens
        text = self._detokenizer.push(b"" if is_added_bos else self._token_bytes(token_id), is_last)
        self._emit(TokenDelta(token_id, text=text, logprob=self._logprob(token_id, logits)))

    def _emit(self, delta: TokenDelta) -> None:
        if self.needs_routing:
            self._pending_delta = delta
        else:
            self._publish(delta)

    def _publish(self, delta: TokenDelta) -> None:
        self._pending_delta = None
        self.deltas.append(delta)
        if self.streaming:
            self.notify(delta)

    def _token_bytes(self, token_id: int) -> bytes:
        tokenizer = self.prepared.input_processor.tokenizer
        return tokenizer.token_bytes(token_id) if tokenizer else b""

    def _logprob(self, token_id: int, logits: np.ndarray | None) -> Logprob | None:
        num_top_logprobs = self.prepared.sampling_params.logprobs
        if num_top_logprobs is None or logits is None:
            return None
        return compute_logprobs(logits, token_id, num_top_logprobs)

    def _experts_by_layer(self, expert_ids: np.ndarray) -> TokenExperts:
        """Convert `[num_moe_layers, max_top_k]` ids, padded with -1, to a list for every layer."""
        config = self.prepared.input_processor.config
        moe_layers = iter(expert_ids.tolist())
        return [
            [] if layer in config.dense_layers else [i for i in next(moe_layers) if i >= 0]
            for layer in range(config.num_layers)
        ]


class Stream(Iterator[str]):
    """Iterates over a completion's text as it is generated. Closing or dropping it cancels it."""

    def __init__(self, request: GenerationRequest) -> None:
        request.streaming = True
        self.text = ""  # all that has been read so far
        self._request = request

    def __next__(self) -> str:
        return next(delta.text for delta in self.updates() if delta.text)

    def updates(self) -> Iterator[TokenDelta]:
        """Yield each token's delta, with its reasoning, tool calls, logprobs and experts."""
        try:
            for delta in self._request.iter_deltas():
                self.text += delta.text
                yield delta
        except KeyboardInterrupt:
            self.close()
            raise

    def result(self) -> Completion:
        """Wait for the end, and return the whole completion."""
        return self._request.result()

    def close(self) -> None:
        self._request.cancelled = True

    __del__ = close
