"""What the engine needs of whoever it runs for."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import islice
from queue import SimpleQueue

import numpy as np

from moekit.engine.inputs import PreparedRequest
from moekit.engine.outputs import Completion, FinishReason, TokenDelta, TokenExperts, ToolCall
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


class Request(Sequence, ABC):
    """A sequence with someone waiting for it. Its methods are called on the engine's thread."""

    cancelled = closed = False
    streaming = False  # someone is watching its tokens come
    needs_logits = True  # even if the runner has chosen its token
    needs_routing = False

    def __init__(
        self, tokens: list[int], logits_start: int, rule: np.ndarray | None = None
    ) -> None:
        super().__init__(tokens, logits_start, cache_salt=b"" if rule is None else rule.tobytes())
        self.routing_rule = rule

    def is_ready(self) -> bool:
        """Whether it can take its next row of logits now. If not, the batch goes on without it."""
        return True

    def get_sampling_metadata(self, skipped: int) -> SamplingMetadata | None:
        """How to choose the token that comes `skipped` after the next, if that is known yet."""
        return None

    def propose_draft_tokens(self) -> Iterator[DraftToken]:
        """At the tokens that it will append."""
        return iter(())

    def on_chunk(self, prediction: RunnerOutput) -> None:
        """Called for every chunk, whether or not it has wanted rows."""
        return

    @abstractmethod
    def on_output(self, prediction: RunnerOutput) -> None:
        """Take the wanted rows up to `cached`. A request that appends a token is run again."""

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Called once, when the request has given up its pages."""


# The requests that `LLM` makes of the engine.

RequestEvent = TokenDelta | BaseException | None
"""A request's updates come first, if it is streaming, and then its error or `None`."""


class WaitableRequest(Request):
    """A request whose events reach the caller through a queue, unless it sets another `notify`."""

    def __init__(
        self, tokens: list[int], logits_start: int, rule: np.ndarray | None = None
    ) -> None:
        super().__init__(tokens, logits_start, rule)
        self._events: SimpleQueue[RequestEvent] = SimpleQueue()
        self.notify: Callable[[RequestEvent], None] = self._events.put

    def close(self, error: BaseException | None) -> None:
        self.notify(error)

    def iter_deltas(self) -> Iterator[TokenDelta]:
        while isinstance(event := self._events.get(), TokenDelta):
            yield event
        self._events.put(event)  # for the next one who asks
        if event is not None:
            raise event

    def wait(self) -> None:
        for _ in self.iter_deltas():
            pass


class LogitsRequest(WaitableRequest):
    """Collects the logits at every position."""

    def __init__(self, tokens: list[int], vocab_size: int) -> None:
        super().__init__(tokens, logits_start=0)
        self.logits = np.empty((len(tokens), vocab_size), np.float32)

    def on_output(self, prediction: RunnerOutput) -> None:
        self.logits[
            self.num_computed_tokens - len(prediction.logits) : self.num_computed_tokens
        ] = prediction.logits


class GenerationRequest(WaitableRequest):
    """Appends one sampled token after another.

    A token's experts are known only once it has gone through the model itself. If they are wanted,
    each update waits one step for them, and the last token takes a step of its own.
    """

    def __init__(self, order: PreparedRequest) -> None:
        options, prompts, length = (
            order.sampling_params,
            order.input_processor,
            len(order.prompt_token_ids),
        )
        self.needs_routing = options.return_experts
        self._scores_prompt = options.echo and (options.logprobs is not None or self.needs_routing)
        super().__init__(
            list(order.prompt_token_ids),
            0 if self._scores_prompt else length - 1,
            order.routing_rule,
        )
        self.prepared, self.needs_logits = order, options.logprobs is not None
        self.deltas: list[TokenDelta] = []
        self.finish_reason: FinishReason = "cancelled"
        self.num_output_tokens, self.first_token_time, self.last_token_time = 0, 0.0, 0.0

        room = prompts.max_model_len - length + (not self.needs_routing)
        self._limit = room if options.max_tokens is None else min(options.max_tokens, room)
        eos_ids = [token for token in prompts.eos_ids if 0 <= token < prompts.config.vocab_size]
        self._sampler, self._lookup = (
            Sampler(options, order.prompt_token_ids, eos_ids),
            NgramProposer(),
        )
        self._constraint = order.grammar.create_matcher() if order.grammar else None
        self._characters = Detokenizer(order.strip_leading_space)
        self._parser = OutputParser(
            options.stop,
            order.reasoning_state,
            order.tool_call_start_tags,
            order.is_json,
            order.continue_final_message,
        )
        self._held: TokenDelta | None = None
        self._ended = self._has_called = False

    def isolate(self, owner: RequestOwner, cache_salt: bytes, use_prefix_cache: bool) -> None:
        """Prepare it to run among clients who must not starve or read one another.

        It then shares the prefix cache only with requests of this salt, and only in large units.
        """
        self.owner, self.skip_prefix_cache = owner, not use_prefix_cache
        self.cache_salt = hashlib.sha256(cache_salt).digest() + self.cache_salt
        self.delimiters = self.prepared.input_processor.eos_ids
        if self._constraint:
            self._constraint.client = owner.client

    def is_ready(self) -> bool:
        return self._constraint is None or self._constraint.is_ready()

    def close(self, error: BaseException | None) -> None:
        if self._constraint:
            self._constraint.close()
            self._constraint = None  # which is large, and may wait long for a reply's other answers
        super().close(error)

    def get_sampling_metadata(self, skipped: int) -> SamplingMetadata | None:
        depends_on_history = skipped and self.prepared.sampling_params.has_penalties
        if self._constraint or self._scores_prompt or depends_on_history or skipped >= self._left:
            return None
        return self._sampler.get_metadata(skipped)

    def propose_draft_tokens(self) -> Iterator[DraftToken]:
        if self._left < 2 or not self.prepared.sampling_params.speculate:
            return iter(())
        return islice(self._lookup.propose(self.token_ids), self._left - 1)

    def on_output(self, prediction: RunnerOutput) -> None:
        rows = max(len(prediction.logits), len(prediction.token_ids))
        if self.prepared.sampling_params.echo and not (self.deltas or self._held):
            self._echo(0, None)
            for position in range(1, self.num_computed_tokens - rows + 1):
                self._echo(position, None)
        for row, following in enumerate(
            range(self.num_computed_tokens - rows + 1, self.num_computed_tokens + 1)
        ):
            if self._held:
                self._publish(
                    self._held._replace(experts=self._experts(prediction.expert_ids[row]))
                )
            logits = prediction.logits[row] if len(prediction.logits) else None
            if following < len(self.prepared.prompt_token_ids):
                self._echo(following, logits)
            elif self._left:
                self._append(
                    prediction.token_ids[row] if prediction.token_ids else self._choose(logits),
                    logits,
                )
            elif not self._ended:
                self.finish_reason = "length"

    def result(self) -> Completion:
        self.wait()
        return self.to_completion()

    def to_completion(self) -> Completion:
        """Of a request that has been closed."""
        history = self.deltas
        logprobs = [update.logprob for update in history if update.logprob]
        experts = [update.experts for update in history if update.experts]
        return Completion(
            text="".join(update.text for update in history),
            token_ids=[update.token_id for update in history],
            finish_reason=self.finish_reason,
            prompt_tokens=len(self.prepared.prompt_token_ids),
            cached_tokens=self.num_cached_tokens or 0,
            logprobs=logprobs if self.needs_logits else None,
            reasoning="".join(update.reasoning for update in history),
            tool_calls=ToolCall.from_deltas(piece for update in history for piece in update.calls),
            experts=experts if self.needs_routing else None,
        )

    @property
    def _left(self) -> int:
        return 0 if self._ended else self._limit - self.num_output_tokens

    def _choose(self, logits: np.ndarray | None) -> int:
        assert logits is not None
        return sample_token(
            self._constraint.apply_mask(logits) if self._constraint else logits,
            self._sampler.get_metadata(),
        )

    def _append(self, token: int, logits: np.ndarray | None) -> None:
        options = self.prepared.sampling_params
        self._sampler.accept(token)
        self.num_output_tokens, self.last_token_time = (
            self.num_output_tokens + 1,
            time.perf_counter(),
        )
        self.first_token_time = self.first_token_time or self.last_token_time
        is_eos = token in self.prepared.input_processor.eos_ids
        is_stop = token in options.stop_token_ids and not (
            self.prepared.is_json or self._has_called
        )
        # A grammar allows an end-of-text token only once it is complete, and nothing after that.
        is_cut = is_stop or (is_eos and not (options.ignore_eos and self._constraint is None))
        last = is_cut or not self._left
        is_shown = not (is_eos or is_cut or token in self.prepared.skipped_token_ids)
        text = self._characters.push(self._bytes(token) if is_shown else b"", last)
        parts = self._parser.push(
            text, last, check_stop=self.num_output_tokens > options.min_tokens
        )
        self.at_message_end = is_eos and is_cut
        self._has_called |= bool(parts.calls)
        if self._parser.stopped or is_cut:
            self._ended, self.finish_reason = True, "tool_calls" if self._has_called else "stop"
        elif last:
            self._ended, self.finish_reason = True, "length"
        elif self._constraint:
            self._constraint.accept_token(token)
        if self.needs_routing or not self._ended:
            self.token_ids.append(token)
        self._add(TokenDelta(token, *parts, self._logprob(token, logits)))

    def _echo(self, position: int, logits: np.ndarray | None) -> None:
        token, tokenizer = (
            self.prepared.prompt_token_ids[position],
            self.prepared.input_processor.tokenizer,
        )
        is_added = (
            position == 0
            and tokenizer is not None
            and tokenizer.add_bos_token
            and token == tokenizer.bos_id
        )
        last = position == len(self.prepared.prompt_token_ids) - 1 and not self._limit
        text = self._characters.push(b"" if is_added else self._bytes(token), last)
        self._add(TokenDelta(token, text=text, logprob=self._logprob(token, logits)))

    def _add(self, update: TokenDelta) -> None:
        if self.needs_routing:
            self._held = update
        else:
            self._publish(update)

    def _publish(self, update: TokenDelta) -> None:
        self._held = None
        self.deltas.append(update)
        if self.streaming:
            self.notify(update)

    def _bytes(self, token: int) -> bytes:
        tokenizer = self.prepared.input_processor.tokenizer
        return tokenizer.token_bytes(token) if tokenizer else b""

    def _logprob(self, token: int, logits: np.ndarray | None) -> Logprob | None:
        alternatives = self.prepared.sampling_params.logprobs
        if alternatives is None or logits is None:
            return None
        return compute_logprobs(logits, token, alternatives)

    def _experts(self, ids: np.ndarray) -> TokenExperts:
        config, chosen = self.prepared.input_processor.config, iter(ids.tolist())
        return [
            [] if layer in config.dense_layers else [i for i in next(chosen) if i >= 0]
            for layer in range(config.num_layers)
        ]


class Stream(Iterator[str]):
    """An answer's pieces of text. Closing or dropping it stops the answer."""

    def __init__(self, generation: GenerationRequest) -> None:
        generation.streaming = True
        self.text = ""  # so far
        self._generation = generation

    def updates(self) -> Iterator[TokenDelta]:
        """Every token, with its thoughts, calls and the rest, in place of the text alone."""
        try:
            for update in self._generation.iter_deltas():
                self.text += update.text
                yield update
        except KeyboardInterrupt:
            self.close()
            raise

    def __next__(self) -> str:
        return next(update.text for update in self.updates() if update.text)

    def result(self) -> Completion:
        """The whole answer, once it has ended."""
        return self._generation.result()

    def close(self) -> None:
        self._generation.cancelled = True

    __del__ = close
