"""The likelihood of given tokens, and many answers at once, on the engine."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from moekit.engine.inputs import is_conversation
from moekit.engine.request import GenerationRequest, WaitableRequest
from moekit.engine.runners.base import RunnerOutput
from moekit.errors import MoekitError
from moekit.llm import LLM
from moekit.utils import console

AT_ONCE = 64
ROWS_AT_ONCE = 8
"""Of logits, so that each pass over them stays in the processor's cache."""


class LogLikelihoodRequest(WaitableRequest):
    """The log-probabilities of some endings, which all follow the last of the same tokens."""

    def __init__(self, tokens: list[int], endings: Sequence[Sequence[int]]) -> None:
        self._first = len(tokens) - len(endings[0])
        super().__init__(tokens, self._first)
        self._targets = np.array(endings).T
        self.target_logprobs = np.empty(self._targets.shape)  # [rows, endings]
        self.is_greedy = np.empty(self._targets.shape, bool)

    def on_output(self, prediction: RunnerOutput) -> None:
        start = self.num_computed_tokens - len(prediction.logits) - self._first
        for first in range(0, len(prediction.logits), ROWS_AT_ONCE):
            logits = prediction.logits[first : first + ROWS_AT_ONCE]
            rows = slice(start + first, start + first + len(logits))
            shifted = logits - logits.max(1, keepdims=True)
            own = np.take_along_axis(shifted, self._targets[rows], 1)
            self.target_logprobs[rows] = own - np.log(
                np.exp(shifted, out=shifted).sum(1, keepdims=True)
            )
            self.is_greedy[rows] = own == 0
            if np.isnan(own).any():
                raise MoekitError("The model's logits are not finite. Check its weights.")


def compute_log_likelihoods(
    llm: LLM, pairs: Sequence[tuple[list[int], list[int]]]
) -> list[tuple[float, bool]]:
    """Of each (context, ending), and whether greedy decoding would write that ending.

    A context that is too long loses its start. No token is computed twice while the cache lasts.
    """
    askers: dict[tuple[tuple[int, ...], int], list[int]] = defaultdict(list)
    for index, (context, ending) in enumerate(pairs):
        if not 0 < len(ending) <= llm.max_model_len:
            raise MoekitError(
                f"An answer has {len(ending):,} tokens. Give 1 to {llm.max_model_len:,}."
            )
        llm.input_processor.validate_token_ids(context + ending)
        askers[tuple(context + ending[:-1])[-llm.max_model_len :], len(ending)].append(index)

    def context_of(key: tuple[tuple[int, ...], int]) -> tuple[int, ...]:
        return key[0][: len(key[0]) - key[1] + 1]

    questions = [[*keys] for _, keys in groupby(sorted(askers, key=context_of), context_of)]
    results: list[tuple[float, bool]] = [(0.0, False)] * len(pairs)
    with console.progress_bar("Scoring", len(pairs)) as advance:
        for start in range(0, len(questions), AT_ONCE):
            block = questions[start : start + AT_ONCE]
            # A prefix is shared only once it has been computed, so each wave prepares the next.
            waves = block[0][:1], [q[0] for q in block[1:]], [key for q in block for key in q[1:]]
            for wave in waves:
                requests = (
                    LogLikelihoodRequest([*key[0]], [pairs[i][1] for i in askers[key]])
                    for key in wave
                )
                for key, done in zip(wave, llm.run_requests(requests, 4 * AT_ONCE), strict=True):
                    sums, greedy = done.target_logprobs.sum(0), done.is_greedy.min(0)
                    for column, index in enumerate(askers[key]):
                        results[index] = float(sums[column]), bool(greedy[column])
                    advance(len(askers[key]))
    return results


def generate_texts(
    llm: LLM,
    prompts: Sequence[tuple[Any, Mapping[str, Any]]],
    max_concurrency: int = AT_ONCE,
) -> list[str]:
    """For each prompt or conversation, and its options. The checkpoint's defaults do not apply."""
    neutral = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    requests = (
        GenerationRequest(llm.prepare_request(p, is_conversation(p), neutral | dict(own)))
        for p, own in prompts
    )
    texts = []
    with console.progress_bar("Generating", len(prompts)) as advance:
        for done in llm.run_requests(requests, max_concurrency):
            texts.append(done.to_completion().text)
            advance(1)
    return texts
