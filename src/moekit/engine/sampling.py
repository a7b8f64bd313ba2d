"""Sampling parameters, and sampling on the host: penalties, temperature, top-k, top-p and min-p.

This uses NumPy, because torch's threads would compete with those of the CPU kernels.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moekit.errors import MoekitError
from moekit.utils.files import read_json

# These checks are written out because importing pydantic would slow every command's start.
NUMERIC_OPTIONS: dict[str, tuple[Any, float, float]] = {
    "max_tokens": (Integral, 1, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 100),
    "top_k": (Integral, -1, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -math.inf, math.inf),
    "logprobs": (Integral, 0, 100),
    "experts_per_token": (Integral, 1, math.inf),
}
BOOLEAN_OPTIONS = ("ignore_eos", "skip_special_tokens", "echo", "return_experts", "speculate")
STRUCTURED_OUTPUT_OPTIONS = ("json_schema", "regex", "choice", "grammar")

GENERATION_CONFIG = "generation_config.json"
GENERATION_CONFIG_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

INVALID_TOKEN_ID = -1
"""Sampling returns this in place of a token if the logits are not finite."""

BAN_BIAS = np.float32(-1e30)
"""This is finite, so that a banned token can still be sampled where a grammar allows no other."""

CDF_SEGMENT_SIZE = 256
NO_IDS = np.empty(0, np.intp)


@dataclass(frozen=True)
class SamplingParams:
    """The validated options of one generation request. `docs/usage.md` describes each."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = False
    logprobs: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    echo: bool = False
    json_schema: Any = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    experts_per_token: int | None = None
    disabled_experts: Any = ()
    return_experts: bool = False
    speculate: bool = True

    def __post_init__(self) -> None:
        for name, (number_type, low, high) in NUMERIC_OPTIONS.items():
            if name == "max_tokens" and self.echo:  # A request may then only score its prompt.
                low = 0
            value = getattr(self, name)
            if value is not None and not (isinstance(value, number_type) and low <= value <= high):
                allowed = _describe_range(number_type, low, high)
                raise MoekitError(f"{name} is {value!r}. Give {allowed}.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise MoekitError(
                f"min_tokens is {self.min_tokens}, and max_tokens only {self.max_tokens}. "
                "Raise max_tokens."
            )
        if len(given := self.structured_outputs) > 1:
            raise MoekitError(f"{' and '.join(given)} cannot be combined. Give one of them.")
        if not _is_sequence_of(self.stop, str) or not all(self.stop):
            raise MoekitError(
                f"stop is {self.stop!r}. Give one or more strings that are not empty."
            )
        for name in BOOLEAN_OPTIONS:
            if (value := getattr(self, name)) not in (False, True):
                raise MoekitError(f"{name} is {value!r}. Give True or False.")
        if not isinstance(self.logit_bias, Mapping) or not all(
            isinstance(token, Integral) and isinstance(bias, Real) and abs(bias) <= 100
            for token, bias in self.logit_bias.items()
        ):
            raise MoekitError("logit_bias must map token ids to numbers from -100 to 100.")
        if not _is_sequence_of(self.stop_token_ids, Integral):
            raise MoekitError(
                f"stop_token_ids is {self.stop_token_ids!r}. Give a list of token ids."
            )

    @property
    def structured_outputs(self) -> dict[str, Any]:
        """The structured output options that are set. A valid request has one at most."""
        values = {name: getattr(self, name) for name in STRUCTURED_OUTPUT_OPTIONS}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def is_greedy(self) -> bool:
        return self.temperature <= 1e-5

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

    @classmethod
    def from_checkpoint(cls, folder: Path, model_name: str) -> "SamplingParams":
        """Return the defaults, overridden by the checkpoint's `generation_config.json`."""
        generation_config = read_json(folder / GENERATION_CONFIG)
        options = {name: generation_config.get(name) for name in GENERATION_CONFIG_OPTIONS}
        if generation_config.get("do_sample") is False:
            options["temperature"] = 0
        try:
            return cls().with_overrides(**options)
        except MoekitError as error:
            raise MoekitError(f"In the {GENERATION_CONFIG} of {model_name}, {error}") from None

    def with_overrides(self, **options: Any) -> "SamplingParams":
        """Return a copy with these options changed. An option given as `None` keeps its value."""
        names = [option.name for option in fields(self)]
        if unknown := options.keys() - names:
            raise MoekitError(f"Unknown option {min(unknown)!r}. Use any of: {', '.join(names)}.")
        if isinstance(options.get("stop"), str):
            options["stop"] = [options["stop"]]
        changes = {name: value for name, value in options.items() if value is not None}
        return replace(self, **changes)


def _describe_range(number_type: type, low: float, high: float) -> str:
    noun = "a whole number" if number_type is Integral else "a number"
    if high < math.inf:
        return f"{noun} from {low} to {high}"
    return f"{noun}, {low} or more" if low > -math.inf else noun


def _is_sequence_of(values: object, item_type: type) -> bool:
    return isinstance(values, Sequence) and all(isinstance(value, item_type) for value in values)


class Logprob(NamedTuple):
    """A token's logprob under the model itself, before penalties, temperature and filters."""

    token_id: int
    logprob: float
    top: dict[int, float]  # The logprobs of the most likely tokens, in descending order.


class SamplingMetadata(NamedTuple):
    """Everything that sampling one token depends on, besides the logits."""

    sampling_params: SamplingParams
    uniform: float  # The random number, in [0, 1).
    penalized_ids: np.ndarray  # The repetition penalty applies to these tokens.
    bias_ids: np.ndarray  # `bias_values` are then added to these tokens' logits. Ids may repeat.
    bias_values: np.ndarray


class Sampler:
    """One request's sampling state: its random numbers, and the history that penalties need.

    The n-th output token always takes the n-th random number, whatever else is in the batch.
    """

    def __init__(
        self, params: SamplingParams, prompt_token_ids: Sequence[int], eos_ids: Iterable[int] = ()
    ) -> None:
        self._params = params
        self._rng = np.random.default_rng(None if params.seed is None else int(params.seed) % 2**64)
        self._uniforms: deque[float] = deque()
        self._bias_ids = np.fromiter(params.logit_bias, np.intp)
        self._bias_values = np.fromiter(params.logit_bias.values(), np.float32)
        self._seen_ids = set(prompt_token_ids if params.repetition_penalty != 1 else ())
        self._output_counts: Counter[int] = Counter()
        self._min_tokens_left = params.min_tokens
        self._stop_ids = NO_IDS  # These are banned until `min_tokens` is reached.
        if params.min_tokens:
            self._stop_ids = np.fromiter({*eos_ids, *params.stop_token_ids}, np.intp)

    def get_metadata(self, lookahead: int = 0) -> SamplingMetadata:
        """Return the metadata for the next token, or for the one `lookahead` tokens after it.

        Looking ahead is valid only without penalties, which depend on the tokens in between.
        """
        params = self._params
        while len(self._uniforms) <= lookahead:
            self._uniforms.append(self._rng.random())
        penalized_ids = NO_IDS
        if params.repetition_penalty != 1:
            penalized_ids = np.fromiter(self._seen_ids, np.intp)
        bias_ids = self._bias_ids
        bias_values = self._bias_values
        if params.presence_penalty or params.frequency_penalty:
            counts = np.fromiter(self._output_counts.values(), np.float32)
            penalties = -params.presence_penalty - params.frequency_penalty * counts
            bias_ids = np.append(bias_ids, np.fromiter(self._output_counts, np.intp))
            bias_values = np.append(bias_values, penalties)
        if lookahead < self._min_tokens_left:
            bias_ids = np.append(bias_ids, self._stop_ids)
            bias_values = np.append(bias_values, np.full(len(self._stop_ids), BAN_BIAS))
        uniform = self._uniforms[lookahead]
        return SamplingMetadata(params, uniform, penalized_ids, bias_ids, bias_values)

    def accept(self, token_id: int) -> None:
        """Record the token that was sampled, and consume its random number."""
        if token_id == INVALID_TOKEN_ID:
            raise MoekitError(
                "The model's logits are not finite. Check that its weights are not corrupt."
            )
        self._uniforms.popleft()
        self._min_tokens_left -= 1
        self._seen_ids.add(token_id)
        self._output_counts[token_id] += 1


def sample_token(logits: np.ndarray, metadata: SamplingMetadata) -> int:
    """Sample a token from one row of logits, which is left unchanged."""
    params = metadata.sampling_params
    if len(metadata.penalized_ids) or len(metadata.bias_ids):
        logits = logits.copy()
        penalty = np.float32(params.repetition_penalty)
        logits[metadata.penalized_ids] *= penalty ** -np.sign(logits[metadata.penalized_ids])
        np.add.at(logits, metadata.bias_ids, metadata.bias_values)
    best_id = int(logits.argmax())
    if not math.isfinite(logits[best_id]):
        return INVALID_TOKEN_ID
    if params.is_greedy:
        return best_id
    return _invert_cdf(_compute_probs(logits, logits[best_id], params), metadata.uniform)


def _compute_probs(logits: np.ndarray, max_logit: np.float32, params: SamplingParams) -> np.ndarray:
    """Apply temperature, top-k, top-p and min-p, in that order. The result is not normalised."""
    probs = logits - max_logit
    probs *= np.float32(1 / params.temperature)
    np.exp(probs, out=probs)
    if params.top_k > 0:
        _keep_only(probs, _top_k_ids(logits, params.top_k))
    if params.top_p < 1:
        total = float(probs.sum())
        # Tokens below this add up to less than top-p leaves out, so they need no sorting.
        threshold = min((1 - params.top_p) * total / len(probs), 1)
        ids = np.flatnonzero(probs >= threshold)
        ids = ids[np.argsort(-probs[ids], kind="stable")]
        last = probs[ids].cumsum(dtype=np.float64).searchsorted(params.top_p * total)
        _keep_only(probs, ids[: last + 1])
    if params.min_p:
        probs *= probs >= params.min_p
    return probs


def _keep_only(probs: np.ndarray, ids: np.ndarray) -> None:
    kept = probs[ids]
    probs.fill(0)
    probs[ids] = kept


def _invert_cdf(probs: np.ndarray, uniform: float) -> int:
    """Sample an index by inverse transform sampling.

    A cumulative sum is serial, so this finds a segment of the vocabulary first, and then the token.
    """
    start = 0
    if len(probs) > CDF_SEGMENT_SIZE:
        sums = np.add.reduceat(probs, np.arange(0, len(probs), CDF_SEGMENT_SIZE)).astype(np.float64)
        cdf = sums.cumsum()
        target = uniform * cdf[-1]
        segment = int(cdf.searchsorted(target, "right"))
        uniform = min(max(1 - (cdf[segment] - target) / sums[segment], 0), 1 - 1e-9)
        start = segment * CDF_SEGMENT_SIZE
        probs = probs[start : start + CDF_SEGMENT_SIZE]
    cdf = probs.cumsum(dtype=np.float64)
    return start + int(cdf.searchsorted(uniform * cdf[-1], "right"))


def _top_k_ids(logits: np.ndarray, k: int) -> np.ndarray:
    """Return the ids of the `k` highest logits, in descending order. Ties go to the lower id."""
    if not k:
        return NO_IDS
    k = min(k, len(logits))
    ids = np.flatnonzero(logits >= np.partition(logits, -k)[-k])
    return ids[np.argsort(-logits[ids], kind="stable")[:k]]


def compute_logprobs(logits: np.ndarray, token_id: int, num_top: int) -> Logprob:
    """Return a token's logprob, with those of the `num_top` most likely tokens."""
    max_logit = logits.max()
    log_sum_exp = float(max_logit) + math.log(np.exp(logits - max_logit).sum(dtype=np.float64))
    top = {int(index): float(logits[index]) - log_sum_exp for index in _top_k_ids(logits, num_top)}
    return Logprob(token_id, float(logits[token_id]) - log_sum_exp, top)
