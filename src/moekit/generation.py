"""The requests that `LLM` makes of the engine."""

import hashlib
import time
from collections.abc import Callable, Iterator
from itertools import islice
from queue import SimpleQueue

import numpy as np

from moekit.completion import Completion, Experts, FinishReason, ToolCall, Update
from moekit.engine.request import Request
from moekit.engine.runner import Prediction
from moekit.engine.sampling import Draw, Logprob, Sampler, choose, log_probabilities
from moekit.engine.scheduler import Owner
from moekit.engine.speculation import Guess, Lookup
from moekit.order import Order
from moekit.text.answer import AnswerParser
from moekit.text.stream import TextStream

Event = Update | BaseException | None
"""A request's updates come first, if it is streaming, and then its error or `None`."""


class Awaited(Request):
    """A request whose events reach the caller through a queue, unless it sets another `notify`."""

    def __init__(self, tokens: list[int], logits_from: int, rule: np.ndarray | None = None) -> None:
        super().__init__(tokens, logits_from, rule)
        self._events: SimpleQueue[Event] = SimpleQueue()
        self.notify: Callable[[Event], None] = self._events.put

    def close(self, error: BaseException | None) -> None:
        self.notify(error)

    def updates(self) -> Iterator[Update]:
        while isinstance(event := self._events.get(), Update):
            yield event
        self._events.put(event)  # for the next one who asks
        if event is not None:
            raise event

    def wait(self) -> None:
        for _ in self.updates():
            pass


class Scoring(Awaited):
    """Collects the logits at every position."""

    def __init__(self, tokens: list[int], vocab_size: int) -> None:
        super().__init__(tokens, logits_from=0)
        self.logits = np.empty((len(tokens), vocab_size), np.float32)

    def receive(self, prediction: Prediction) -> None:
        self.logits[self.cached - len(prediction.logits) : self.cached] = prediction.logits


class Generation(Awaited):
    """Appends one sampled token after another.

    A token's experts are known only once it has gone through the model itself. If they are wanted,
    each update waits one step for them, and the last token takes a step of its own.
    """

    def __init__(self, order: Order) -> None:
        options, prompts, length = order.options, order.prompts, len(order.ids)
        self.wants_experts = options.return_experts
        self._scores_prompt = options.echo and (options.logprobs is not None or self.wants_experts)
        super().__init__(list(order.ids), 0 if self._scores_prompt else length - 1, order.rule)
        self.order, self.wants_logits = order, options.logprobs is not None
        self.history: list[Update] = []
        self.finish_reason: FinishReason = "cancelled"
        self.generated, self.first_at, self.last_at = 0, 0.0, 0.0

        room = prompts.context - length + (not self.wants_experts)
        self._limit = room if options.max_tokens is None else min(options.max_tokens, room)
        eos_ids = [token for token in prompts.eos_ids if 0 <= token < prompts.config.vocab_size]
        self._sampler, self._lookup = Sampler(options, order.ids, eos_ids), Lookup()
        self._constraint = order.grammar.start() if order.grammar else None
        self._characters = TextStream(order.drops_space)
        self._parser = AnswerParser(
            options.stop, order.thinking, order.call_openers, order.is_json, order.continues
        )
        self._held: Update | None = None
        self._ended = self._has_called = False

    def isolate(self, owner: Owner, cache_salt: bytes, uses_cache: bool) -> None:
        """Prepare it to run among clients who must not starve or read one another.

        It then shares the prefix cache only with requests of this salt, and only in large units.
        """
        self.owner, self.is_private = owner, not uses_cache
        self.cache_salt = hashlib.sha256(cache_salt).digest() + self.cache_salt
        self.delimiters = self.order.prompts.eos_ids
        if self._constraint:
            self._constraint.client = owner.client

    def is_ready(self) -> bool:
        return self._constraint is None or self._constraint.is_ready()

    def close(self, error: BaseException | None) -> None:
        if self._constraint:
            self._constraint.close()
            self._constraint = None  # which is large, and may wait long for a reply's other answers
        super().close(error)

    def draw(self, skipped: int) -> Draw | None:
        depends_on_history = skipped and self.order.options.has_penalties
        if self._constraint or self._scores_prompt or depends_on_history or skipped >= self._left:
            return None
        return self._sampler.draw(skipped)

    def guesses(self) -> Iterator[Guess]:
        if self._left < 2 or not self.order.options.speculate:
            return iter(())
        return islice(self._lookup.guesses(self.tokens), self._left - 1)

    def receive(self, prediction: Prediction) -> None:
        rows = max(len(prediction.logits), len(prediction.tokens))
        if self.order.options.echo and not (self.history or self._held):
            self._echo(0, None)
            for position in range(1, self.cached - rows + 1):
                self._echo(position, None)
        for row, following in enumerate(range(self.cached - rows + 1, self.cached + 1)):
            if self._held:
                self._publish(self._held._replace(experts=self._experts(prediction.experts[row])))
            logits = prediction.logits[row] if len(prediction.logits) else None
            if following < len(self.order.ids):
                self._echo(following, logits)
            elif self._left:
                self._append(
                    prediction.tokens[row] if prediction.tokens else self._choose(logits), logits
                )
            elif not self._ended:
                self.finish_reason = "length"

    def result(self) -> Completion:
        self.wait()
        return self.completion()

    def completion(self) -> Completion:
        """Of a request that has been closed."""
        history = self.history
        logprobs = [update.logprob for update in history if update.logprob]
        experts = [update.experts for update in history if update.experts]
        return Completion(
            text="".join(update.text for update in history),
            token_ids=[update.token_id for update in history],
            finish_reason=self.finish_reason,
            prompt_tokens=len(self.order.ids),
            cached_tokens=self.reused or 0,
            logprobs=logprobs if self.wants_logits else None,
            reasoning="".join(update.reasoning for update in history),
            tool_calls=ToolCall.gather(piece for update in history for piece in update.calls),
            experts=experts if self.wants_experts else None,
        )

    @property
    def _left(self) -> int:
        return 0 if self._ended else self._limit - self.generated

    def _choose(self, logits: np.ndarray | None) -> int:
        assert logits is not None
        return choose(
            self._constraint.allowed(logits) if self._constraint else logits, self._sampler.draw()
        )

    def _append(self, token: int, logits: np.ndarray | None) -> None:
        options = self.order.options
        self._sampler.accept(token)
        self.generated, self.last_at = self.generated + 1, time.perf_counter()
        self.first_at = self.first_at or self.last_at
        is_eos = token in self.order.prompts.eos_ids
        is_stop = token in options.stop_token_ids and not (self.order.is_json or self._has_called)
        # A grammar allows an end-of-text token only once it is complete, and nothing after that.
        is_cut = is_stop or (is_eos and not (options.ignore_eos and self._constraint is None))
        last = is_cut or not self._left
        is_shown = not (is_eos or is_cut or token in self.order.skipped_ids)
        text = self._characters.push(self._bytes(token) if is_shown else b"", last)
        parts = self._parser.push(text, last, may_stop=self.generated > options.min_tokens)
        self.ends_message = is_eos and is_cut
        self._has_called |= bool(parts.calls)
        if self._parser.stopped or is_cut:
            self._ended, self.finish_reason = True, "tool_calls" if self._has_called else "stop"
        elif last:
            self._ended, self.finish_reason = True, "length"
        elif self._constraint:
            self._constraint.accept(token)
        if self.wants_experts or not self._ended:
            self.tokens.append(token)
        self._add(Update(token, *parts, self._logprob(token, logits)))

    def _echo(self, position: int, logits: np.ndarray | None) -> None:
        token, tokenizer = self.order.ids[position], self.order.prompts.tokenizer
        is_added = (
            position == 0
            and tokenizer is not None
            and tokenizer.adds_bos
            and token == tokenizer.bos_id
        )
        last = position == len(self.order.ids) - 1 and not self._limit
        text = self._characters.push(b"" if is_added else self._bytes(token), last)
        self._add(Update(token, text=text, logprob=self._logprob(token, logits)))

    def _add(self, update: Update) -> None:
        if self.wants_experts:
            self._held = update
        else:
            self._publish(update)

    def _publish(self, update: Update) -> None:
        self._held = None
        self.history.append(update)
        if self.streaming:
            self.notify(update)

    def _bytes(self, token: int) -> bytes:
        tokenizer = self.order.prompts.tokenizer
        return tokenizer.token_bytes(token) if tokenizer else b""

    def _logprob(self, token: int, logits: np.ndarray | None) -> Logprob | None:
        alternatives = self.order.options.logprobs
        if alternatives is None or logits is None:
            return None
        return log_probabilities(logits, token, alternatives)

    def _experts(self, ids: np.ndarray) -> Experts:
        config, chosen = self.order.prompts.config, iter(ids.tolist())
        return [
            [] if layer in config.dense_layers else [i for i in next(chosen) if i >= 0]
            for layer in range(config.layers)
        ]


class Stream(Iterator[str]):
    """An answer's pieces of text. Closing or dropping it stops the answer."""

    def __init__(self, generation: Generation) -> None:
        generation.streaming = True
        self.text = ""  # so far
        self._generation = generation

    def updates(self) -> Iterator[Update]:
        """Every token, with its thoughts, calls and the rest, in place of the text alone."""
        try:
            for update in self._generation.updates():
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
