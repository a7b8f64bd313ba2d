"""Batched log-likelihood scoring and generation on the engine, on which the benchmarks build."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby, starmap
from typing import Any, NamedTuple

import numpy as np

from moekit.engine.inputs import is_conversation
from moekit.engine.request import GenerationRequest, WaitableRequest
from moekit.engine.runners.base import RunnerOutput
from moekit.errors import MoekitError
from moekit.llm import LLM
from moekit.utils import console

BATCH_SIZE = 64
LOGITS_CHUNK_ROWS = 8
"""Logits are processed this many rows at a time, so that each pass stays in the CPU's cache."""

GREEDY_OPTIONS = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


class LogLikelihoodRequest(WaitableRequest):
    """Computes the logprobs of continuations of equal length, from the last rows of one prefill."""

    def __init__(self, tokens: list[int], continuations: Sequence[Sequence[int]]) -> None:
        self._first_scored_position = len(tokens) - len(continuations[0])
        super().__init__(tokens, self._first_scored_position)
        self._targets = np.array(continuations).T  # [rows, continuations], as are the next two
        self.target_logprobs = np.empty(self._targets.shape)
        self.is_greedy = np.empty(self._targets.shape, bool)

    def on_output(self, output: RunnerOutput) -> None:
        first_row = self.num_computed_tokens - len(output.logits) - self._first_scored_position
        for offset in range(0, len(output.logits), LOGITS_CHUNK_ROWS):
            logits = output.logits[offset : offset + LOGITS_CHUNK_ROWS]
            rows = slice(first_row + offset, first_row + offset + len(logits))
            shifted = logits - logits.max(1, keepdims=True)
            target_logits = np.take_along_axis(shifted, self._targets[rows], 1)
            log_sum_exp = np.log(np.exp(shifted, out=shifted).sum(1, keepdims=True))
            self.target_logprobs[rows] = target_logits - log_sum_exp
            self.is_greedy[rows] = target_logits == 0
            if np.isnan(target_logits).any():
                raise MoekitError("The model's logits are not finite. Check its weights.")


class _Prefill(NamedTuple):
    """One forward pass. It serves all continuations that differ only in their last token."""

    input_ids: tuple[int, ...]
    num_targets: int

    def get_context(self) -> tuple[int, ...]:
        return self.input_ids[: len(self.input_ids) - self.num_targets + 1]


def compute_log_likelihoods(
    llm: LLM, pairs: Sequence[tuple[list[int], list[int]]]
) -> list[tuple[float, bool]]:
    """Return the log-likelihood of each (context, continuation), and whether it is the greedy one.

    A context that is too long is truncated from the left. Requests are ordered so that no token is
    computed twice while it is still in the prefix cache.
    """
    pair_indices: dict[_Prefill, list[int]] = defaultdict(list)
    for index, (context, continuation) in enumerate(pairs):
        if not 0 < len(continuation) <= llm.max_model_len:
            raise MoekitError(
                f"An answer has {len(continuation):,} tokens. Give 1 to {llm.max_model_len:,}."
            )
        llm.input_processor.validate_token_ids(context + continuation)
        input_ids = tuple(context + continuation[:-1])[-llm.max_model_len :]
        pair_indices[_Prefill(input_ids, len(continuation))].append(index)

    def build_request(prefill: _Prefill) -> LogLikelihoodRequest:
        continuations = [pairs[index][1] for index in pair_indices[prefill]]
        return LogLikelihoodRequest(list(prefill.input_ids), continuations)

    # A question is the prefills that have the same context.
    prefills = sorted(pair_indices, key=_Prefill.get_context)
    questions = [list(group) for _, group in groupby(prefills, _Prefill.get_context)]
    results: list[tuple[float, bool]] = [(0.0, False)] * len(pairs)
    with console.progress_bar("Scoring", len(pairs)) as advance:
        for start in range(0, len(questions), BATCH_SIZE):
            batch = questions[start : start + BATCH_SIZE]
            # The prefix cache shares only what has been computed, so a batch runs in three waves.
            # The first caches the few-shot examples, and the second each question's context.
            waves = (
                batch[0][:1],
                [question[0] for question in batch[1:]],
                [prefill for question in batch for prefill in question[1:]],
            )
            for wave in waves:
                finished = llm.run_requests(map(build_request, wave), 4 * BATCH_SIZE)
                for prefill, request in zip(wave, finished, strict=True):
                    sums = request.target_logprobs.sum(0)
                    is_greedy = request.is_greedy.min(0)
                    for column, index in enumerate(pair_indices[prefill]):
                        results[index] = float(sums[column]), bool(is_greedy[column])
                    advance(len(pair_indices[prefill]))
    return results


def generate_texts(
    llm: LLM, prompts: Sequence[tuple[Any, Mapping[str, Any]]], max_concurrency: int = BATCH_SIZE
) -> list[str]:
    """Return the completion of each (prompt or conversation, sampling options).

    Decoding is greedy unless the options say otherwise. The checkpoint's defaults do not apply.
    """

    def build_request(prompt: Any, options: Mapping[str, Any]) -> GenerationRequest:
        options = {**GREEDY_OPTIONS, **options}
        return GenerationRequest(llm.prepare_request(prompt, is_conversation(prompt), options))

    texts = []
    with console.progress_bar("Generating", len(prompts)) as advance:
        for request in llm.run_requests(starmap(build_request, prompts), max_concurrency):
            texts.append(request.to_completion().text)
            advance(1)
    return texts
