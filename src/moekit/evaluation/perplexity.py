"""Perplexity and KL divergence, over the rolling windows of lm-evaluation-harness."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from moekit.data.columns import ColumnMap, ColumnNames
from moekit.data.reader import DatasetLike, DatasetReader
from moekit.data.token_chunks import iter_token_chunks
from moekit.errors import MoekitError
from moekit.evaluation.intervals import RateEstimator
from moekit.evaluation.scoring import LogLikelihoodRequest
from moekit.llm import LLM

DEFAULT_WINDOW = 2048
MAX_CONCURRENCY = 16
KL_CHUNK_ROWS = 64


class RollingWindow(NamedTuple):
    """The tokens of one forward pass, and those that it is scored on."""

    document: int
    inputs: list[int]
    targets: list[int]  # The next tokens after the last `len(targets)` inputs.


def get_prefix_token_id(llm: LLM) -> int:
    """Return the token from which a document's first token is predicted: BOS, or else EOS."""
    tokenizer = llm.input_processor.require_tokenizer()
    known = [t for t in (tokenizer.bos_id, tokenizer.eos_id, *sorted(llm.eos_ids)) if t is not None]
    if not known:
        raise MoekitError("The tokenizer has no BOS or EOS token. Set its eos_token.")
    return known[0]


def iter_rolling_windows(
    llm: LLM, data: DatasetLike, length: int, max_tokens: int | None
) -> Iterator[RollingWindow]:
    """Yield windows that predict each token once. A document's last one extends back to be full."""
    if not 1 <= length <= llm.max_model_len:
        raise MoekitError(f"The window is {length:,}. Give 1 to {llm.max_model_len:,} tokens.")
    tokenizer = llm.input_processor.require_tokenizer()
    previous_document = None
    context: list[int] = []
    for document, ids in iter_token_chunks(data, tokenizer, length, max_tokens):
        llm.input_processor.validate_token_ids(ids)
        if document != previous_document:
            context = [get_prefix_token_id(llm)]
        yield RollingWindow(document, (context + ids[:-1])[-length:], ids)
        previous_document = document
        context = ids


def perplexity(
    llm: LLM,
    data: DatasetLike,
    *,
    window: int | None = None,
    max_tokens: int | None = None,
    against: LLM | None = None,
    columns: ColumnMap | None = None,
    ignore_columns: ColumnNames | None = None,
    advance: Callable[[int], object] = lambda _: None,
) -> dict[str, Any]:
    """Return the perplexity, the loss in nats and the bits per byte of `data`.

    With `against`, the result also has the KL divergence of `llm` from that model, in nats.
    `advance` is called with the number of tokens in each window that is scored.
    """
    if window is None:
        window = min(llm.max_model_len, DEFAULT_WINDOW)
    tokenizer = llm.input_processor.require_tokenizer()
    reader = DatasetReader.from_data(data, columns, ignore_columns)
    windows = iter_rolling_windows(llm, reader, window, max_tokens)
    scored = _compare_windows(llm, against, windows) if against else _score_windows(llm, windows)

    estimator = RateEstimator()
    num_tokens = num_bytes = 0
    for (document, _, targets), sums in scored:
        estimator.add(document, sums, len(targets))
        num_tokens += len(targets)
        num_bytes += sum(len(tokenizer.token_bytes(token)) for token in targets)
        advance(len(targets))

    means, intervals = estimator.estimate()
    loss, *comparison = means.tolist()
    loss_interval, *_ = intervals.tolist()
    result = llm.model_info | {
        "window": window,
        "tokens": num_tokens,
        "perplexity": math.exp(min(loss, 700)),  # A much larger loss would overflow.
        "loss": loss,
        "loss_interval": None if math.isnan(loss_interval) else loss_interval,
        "bits_per_byte": loss * num_tokens / num_bytes / math.log(2),
    }
    if against:
        kl, same_top_token = comparison
        result |= {"kl": kl, "same_top_token": same_top_token, "against": against.model_info}
    return result


class _WindowRequest(LogLikelihoodRequest):
    def __init__(self, window: RollingWindow) -> None:
        super().__init__(window.inputs, [window.targets])
        self.window = window
        self.skip_prefix_cache = True


def _score_windows(
    llm: LLM, windows: Iterator[RollingWindow]
) -> Iterator[tuple[RollingWindow, np.ndarray]]:
    """Yield each window with `[loss]`, summed over its targets."""
    for request in llm.run_requests(map(_WindowRequest, windows), MAX_CONCURRENCY):
        yield request.window, -request.target_logprobs.sum(0)


def _compare_windows(
    llm: LLM, reference: LLM, windows: Iterator[RollingWindow]
) -> Iterator[tuple[RollingWindow, np.ndarray]]:
    """Yield each window with `[loss, KL divergence, same top token]`, summed over its targets."""

    def encode_probe(model: LLM) -> list[int]:
        return model.input_processor.require_tokenizer().encode("The same tokens, 123")

    same_size = reference.config.vocab_size == llm.config.vocab_size
    if not same_size or encode_probe(llm) != encode_probe(reference):
        raise MoekitError(
            "The two models have different tokenizers. Compare models with the same tokenizer."
        )
    for window in windows:
        logits = llm.logits(window.inputs)[-len(window.targets) :]
        reference_logits = reference.logits(window.inputs)[-len(window.targets) :]
        targets = torch.tensor(window.targets)[:, None]
        sums = np.zeros(3)
        for start in range(0, len(targets), KL_CHUNK_ROWS):
            rows = slice(start, start + KL_CHUNK_ROWS)
            log_q = logits[rows].log_softmax(1)
            log_p = reference_logits[rows].log_softmax(1)
            loss = -log_q.gather(1, targets[rows])
            kl = log_p.exp() * (log_p - log_q)
            same_top_token = log_q.argmax(1) == log_p.argmax(1)
            sums += [term.sum().item() for term in (loss, kl, same_top_token)]
        yield window, sums
