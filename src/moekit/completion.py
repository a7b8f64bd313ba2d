"""The requests that `LLM` makes of the engine, and what they return."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Literal

import numpy as np

from moekit.engine.engine import Request
from moekit.engine.runner import Prediction
from moekit.engine.sampling import Draw, Logprob, Sampler, Sampling, choose, log_probabilities
from moekit.text.stream import TextStream
from moekit.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # includes the token that ended the answer, which `text` leaves out
    finish_reason: FinishReason  # "length": cut short by `max_tokens` or by the context
    prompt_tokens: int
    cached_tokens: int  # of the prompt, those that did not have to be computed
    logprobs: list[Logprob] | None


class Awaited(Request):
    """A request whose pieces of text, and then its end, reach the caller through a queue."""

    def __init__(self, tokens: list[int], logits_from: int) -> None:
        super().__init__(tokens, logits_from)
        self._events: SimpleQueue[str | BaseException | None] = SimpleQueue()

    def close(self, error: BaseException | None) -> None:
        self._events.put(error)

    def pieces(self) -> Iterator[str]:
        while isinstance(event := self._events.get(), str):
            yield event
        self._events.put(event)  # for the next one who asks
        if event is not None:
            raise event

    def wait(self) -> None:
        for _ in self.pieces():
            pass


class Scoring(Awaited):
    """Collects the logits at every position."""

    def __init__(self, tokens: list[int], vocab_size: int) -> None:
        super().__init__(tokens, logits_from=0)
        self.logits = np.empty((len(tokens), vocab_size), np.float32)

    def receive(self, prediction: Prediction) -> None:
        self.logits[self.cached - len(prediction.logits) : self.cached] = prediction.logits


class Generation(Awaited):
    """Appends one sampled token after another."""

    def __init__(
        self,
        prompt: list[int],
        options: Sampling,
        context: int,
        eos_ids: Collection[int],
        tokenizer: Tokenizer | None,
        starts_text: bool,
    ) -> None:
        super().__init__(list(prompt), logits_from=len(prompt) - 1)
        self.streaming, self.wants_logits = False, options.logprobs is not None
        self._options, self._tokenizer, self._eos_ids = options, tokenizer, eos_ids
        self._prompt_tokens = len(prompt)
        self._limit = min(options.max_tokens or context, context - len(prompt) + 1)
        self._sampler = Sampler(options, prompt)
        self._text = TextStream(
            options.stop, starts_text and bool(tokenizer and tokenizer.adds_space)
        )
        self._pieces: list[str] = []
        self._answer: list[int] = []
        self._logprobs: list[Logprob] = []
        self._finish_reason: FinishReason = "cancelled"

    def draw(self, skipped: int) -> Draw | None:
        if len(self._answer) + skipped >= self._limit or (skipped and self._options.has_penalties):
            return None
        return self._sampler.draw(skipped)

    def receive(self, prediction: Prediction) -> None:
        options, (logits, tokens) = self._options, prediction
        token = tokens[0] if tokens else choose(logits[0], self._sampler.draw())
        self._sampler.accept(token)
        self._answer.append(token)
        if options.logprobs is not None:
            self._logprobs.append(log_probabilities(logits[0], token, options.logprobs))

        is_eos = token in self._eos_ids
        ended = (is_eos and not options.ignore_eos) or token in options.stop_token_ids
        full = len(self._answer) == self._limit
        if self._tokenizer:
            data = b"" if is_eos or ended else self._tokenizer.token_bytes(token)
            if piece := self._text.push(data, last=ended or full):
                self._pieces.append(piece)
                if self.streaming:
                    self._events.put(piece)
        if ended or self._text.stopped:
            self._finish_reason = "stop"
        elif full:
            self._finish_reason = "length"
        else:
            self.tokens.append(token)

    def result(self) -> Completion:
        self.wait()
        return Completion(
            text="".join(self._pieces),
            token_ids=self._answer,
            finish_reason=self._finish_reason,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self.reused or 0,
            logprobs=None if self._options.logprobs is None else self._logprobs,
        )


class Stream(Iterator[str]):
    """An answer's pieces of text. Closing or dropping it stops the answer."""

    def __init__(self, generation: Generation) -> None:
        generation.streaming = True
        self.text = ""  # so far
        self._generation, self._pieces = generation, generation.pieces()

    def __next__(self) -> str:
        try:
            self.text += (piece := next(self._pieces))
        except KeyboardInterrupt:
            self.close()
            raise
        return piece

    def result(self) -> Completion:
        """The whole answer, once it has ended."""
        return self._generation.result()

    def close(self) -> None:
        self._generation.cancelled = True

    __del__ = close
