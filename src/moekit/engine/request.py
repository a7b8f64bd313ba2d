"""What the engine needs of whoever it runs for."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from moekit.engine.runner import Prediction
from moekit.engine.sampling import Draw
from moekit.engine.scheduler import Sequence
from moekit.engine.speculation import Guess


class Request(Sequence, ABC):
    """A sequence with someone waiting for it. Its methods are called on the engine's thread."""

    cancelled = closed = False
    streaming = False  # someone is watching its tokens come
    wants_logits = True  # even if the runner has chosen its token
    wants_experts = False

    def __init__(self, tokens: list[int], logits_from: int, rule: np.ndarray | None = None) -> None:
        super().__init__(tokens, logits_from, cache_salt=b"" if rule is None else rule.tobytes())
        self.rule = rule

    def is_ready(self) -> bool:
        """Whether it can take its next row of logits now. If not, the batch goes on without it."""
        return True

    def draw(self, skipped: int) -> Draw | None:
        """How to choose the token that comes `skipped` after the next, if that is known yet."""
        return None

    def guesses(self) -> Iterator[Guess]:
        """At the tokens that it will append."""
        return iter(())

    def observe(self, prediction: Prediction) -> None:
        """Called for every chunk, whether or not it has wanted rows."""
        return

    @abstractmethod
    def receive(self, prediction: Prediction) -> None:
        """Take the wanted rows up to `cached`. A request that appends a token is run again."""

    @abstractmethod
    def close(self, error: BaseException | None) -> None:
        """Called once, when the request has given up its pages."""
